"""Demux once, index, plan the fewest packets, and let libavcodec or NVDEC execute the plan."""
