# Frames with the codec's motion vectors, and optical flow with its confidence.
#
#   raypipe run --config motion VIDEOS OUT
#
# Flow needs OpenCV: pip install opencv-python-headless. See docs/motion.md.
clip:
  sampler: window
  frames: 8
  stride: 2
  position: center
  size: 224
  audio: none
  motion_vectors: true    # H.264 and MPEG-1, 2 and 4. Other codecs fail as `unsupported`.
  flow: dis
  flow_to: next_sample    # or next_frame

# Motion vectors come from libavcodec, so NVDEC would have nothing to do.
decoder: cpu
