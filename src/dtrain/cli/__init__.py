"""The command line: it parses, calls one function, and turns errors into messages."""
