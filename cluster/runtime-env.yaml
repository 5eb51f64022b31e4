# For `ray job submit --runtime-env cluster/runtime-env.yaml --working-dir .` on a cluster that has
# only Ray. Each node installs these once; raypipe itself travels in the working folder.
# They are those of pyproject.toml with its `flow` extra, and what Ray Data needs.
pip:
  packages:
    - av>=18.1,<19
    - chardet>=7.8,<8
    - fsspec>=2024.6
    - indexed_gzip>=1.10,<2
    - lazy-loader>=0.4
    - numpy>=2.0
    - opencv-python-headless>=4.10
    - pandas>=2.2.3
    - pillow>=10.3
    - psutil>=6
    - pyarrow>=23
    - pydantic>=2.10,<3
    - PyNvVideoCodec>=3.0,<4; sys_platform == 'linux'
    - PyYAML>=6.0
    - requests>=2.31
    - tenacity>=9
    - torch>=2.11
    - torchaudio>=2.11
    - tqdm>=4.66
config:
  setup_timeout_seconds: 1800    # torch's CUDA libraries are gigabytes
excludes: [.venv, data, raypipe-demo]
