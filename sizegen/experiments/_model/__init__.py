"""The paper's model, its encodings and its reference, which `sweep`, `worst-case` and `vary` share."""
