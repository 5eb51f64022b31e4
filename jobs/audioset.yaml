# AudioSet: CAV-MAE's filter bank and 10 frames from each 10 s segment.
#
#   raypipe run --config audioset
#
# The manifest is the dataset's own balanced_train_segments.csv (or eval_ or unbalanced_train_),
# as shipped. Each segment is a file of its own, named after its YouTube id and its start.
manifest: data/audioset/balanced_train_segments.csv
output: data/audioset/shards
# root: data/audioset/video
# read:
#   pattern: "{YTID}.mp4"    # if your downloader named the files another way

clip:
  frames: 10    # 0 for sound alone, which also takes WAV and FLAC files
  size: 224
  audio: cavmae

frame_format: jpeg
audio_dtype: float16

# Many of the original uploads are gone, so some rows always fail as `missing`.
max_failed: 0.3
