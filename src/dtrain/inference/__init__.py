"""Using a trained model: evaluating, predicting and exporting."""
