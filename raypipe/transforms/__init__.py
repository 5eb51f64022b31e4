"""Augmentation. Each function makes one draw for a whole clip, from the generator it is given."""
