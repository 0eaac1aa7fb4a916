"""Intel's operands."""
