"""Small real tasks with hidden checks, for any model."""
