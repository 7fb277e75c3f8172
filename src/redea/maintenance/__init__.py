"""Moving sessions between stores, erasing from them, and freeing space."""
