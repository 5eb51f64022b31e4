# VideoMAE's 5x3 evaluation: five windows of 16 frames at stride 4, each with three crops.
#
#   raypipe run --config videomae_eval
#
# `video` is 15, 16, 3, 224, 224. Average the model's softmax over the first axis. To evaluate
# without storing 36 MB a video, give this job to `stream(job, shuffle=False)`.
manifest: data/kinetics/val.csv
output: data/kinetics/videomae_eval
# read:
#   classes: data/kinetics/classes.txt    # one name a line, in the order of the model's outputs

clip:
  sampler: window
  frames: 16
  stride: 4
  windows: 5
  position: center
  align_to_stride: true    # VideoMAE keeps every fourth frame, and takes its windows from those.
  size: 224
  crops: 3
  crop_rounding: down
  # augment: {normalize: true, layout: CTHW}    # the model's input, at four times the size
  audio: none
