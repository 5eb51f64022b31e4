"""The one process that holds a GPU's decoders, for all the workers of a node.

Processes take turns on a GPU, and NVDEC launches a kernel for each frame that it puts out. Seven
processes that check every frame are therefore many times as slow as seven threads of one.

    workers' children          client.py    send plans, and get frames
    the GPU's process          server.py    executes them, on two threads for each engine
    its parent                 keeper.py    ends it if it hangs, and starts the next
"""
