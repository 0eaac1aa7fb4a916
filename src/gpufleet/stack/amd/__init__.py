"""AMD's operands."""
