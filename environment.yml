# The environment for a real GPU. From this folder: micromamba create -f environment.yml
name: diag
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - numpy<1.24
  - cudatoolkit=11.2
  - cudnn=8
  - nccl
  - pynvml
  - jupyterlab
  - ipywidgets
  - pandas
  - seaborn
  - pip
  - pip:
      - -e .[cu112]
