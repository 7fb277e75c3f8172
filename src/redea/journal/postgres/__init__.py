"""The store that several machines share. It needs the `fleet` extra."""
