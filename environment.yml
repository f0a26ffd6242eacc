# conda env create -f environment.yml && conda activate score-reid
# pyproject.toml lists the dependencies, and constraints.txt has their exact versions.
name: score-reid
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.14
  - pip
  - make
  - pip:
      - -c constraints.txt
      - -e .[dev]
