"""A destination that only stores."""
