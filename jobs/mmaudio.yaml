# MMAudio: the first 8 s as two views and a waveform, from one pass over the file.
#
#   raypipe run --config mmaudio
#
# `video_clip` is 64, 3, 384, 384 for CLIP, which takes it divided by 255. `video_sync` is
# 200, 3, 224, 224 for Synchformer. Videos shorter than 8 s fail, as they do in MMAudio.
manifest: data/vggsound/train.csv
output: data/vggsound/mmaudio

clip:
  interpolation: bicubic
  pad: error
  views:
    clip: {fps: 8, frames: 64, size: 384, fit: stretch}
    sync:
      fps: 25
      frames: 200
      size: 224
      # Synchformer's input, at four times the size:
      # augment: {normalize: {mean: [0.5, 0.5, 0.5], std: [0.5, 0.5, 0.5]}}
  # The 44.1 kHz models take `sample_rate_hz: 44100`.
  audio: {kind: waveform, sample_rate_hz: 16000, seconds: 8, peak: 0.95}
