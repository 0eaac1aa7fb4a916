"""Commands. They wire things together, import lazily and hold no rules."""
