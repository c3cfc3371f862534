"""The models that the experiments measure, with their encodings and their reference."""
