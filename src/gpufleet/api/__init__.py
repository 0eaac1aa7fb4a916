"""Resource types and well-known names. No I/O."""
