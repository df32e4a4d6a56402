"""One file for each command or public function. Each builds its parts, and then calls the engine."""
