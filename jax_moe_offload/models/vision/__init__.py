"""Image encoders, as pure functions like the families. `loading/vision.py` chooses a checkpoint's."""
