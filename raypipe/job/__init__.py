"""A job from its manifest to its report. An executor loads the clips, so it needs no Ray."""
