# The runs that the notebooks train. The built-in profiles are in score/profiles.yaml; docs/studies.md explains this file.

# The rows of Tables 1, 2, 4, 5 and 6 and the curves of Figure 4. Add your own as FILE.py:CLASS.
methods: [joint, sft, lwf, aka, patchkd, lstkc, dkp, dask, dkc, bi-c2r, spd, crl, prd, praka, fcs, score-released, score, score-plus]
# The baseline that is shown beside SCORE in Table 8 and Figures 7 and 8.
rival: dkc
# Extra rows, each of which is compared with the previous one.
ablations: []
# The values of SCORE's hyperparameters to try.
sweeps:
  alpha: [0.25, 0.5, 0.75, 1, 1.5]
  beta: [0.1, 0.25, 0.5, 1, 2]
  k: [1, 3, 5, 7, 10]
  s: [1, 2, 3, 5]
# With more than one seed, tables show the mean and standard deviation.
seeds: [0]
ablation_seeds: [0]
# Overrides of the trainer's settings, for every run.
settings: {}
# Where runs execute: auto, cores, here, gpus or slurm. See docs/grid.md.
executor: auto
executor_options: {}
# The notebooks that `dvc repro` executes, in this order.
notebooks: [03_first_table, 01_data, 02_method, 06_ablations, 04_training, 05_orders, 07_features, 08_forgetting, 09_costs, 10_cloth_consistent, 11_score_plus, 15_galleries, 16_evidence]

# A built-in profile's section overrides the keys above. A section with a `base` is a study of your own.
profiles:
  demo:
    ablation_seeds: [0, 1, 2]
  # The results on real photographs. The first row is the control. The rows named in ablations use ablation_seeds.
  # Each joint row trains for as many steps as the lifelong rows with the same recipe.
  # A row named `NAME control` is the matched control of the row NAME.
  photo: &evidence
    notebooks: [16_evidence]
    scorecards: true
    methods:
      - &control {name: SFT + fusion + second view, method: sft, fusion: 0.5, second_view: true}
      - score
      - score-released
      - sft
      - lstkc
      - lstkc++
      - dkp
      - dkc
      - bi-c2r
      - &matched {name: score-plus control, method: score-plus, contrast: 0, retention: 0, memory: 0, shrinkage: 0}
      - score-plus
      - &joint {name: JointTrain, method: joint, epochs: 11}
    ablations: [*control, score]
    ablation_seeds: [0, 1, 2]
  photo-swapped:
    <<: *evidence
    methods: [*control, score, score-released, *matched, score-plus, *joint]
  photo-vit: &vit
    notebooks: [16_evidence]
    scorecards: true
    methods: [*control, score, *matched, score-plus, *joint]
  photo-vit-swapped: *vit
  photo-reduced: &reduced
    notebooks: [16_evidence]
    scorecards: true
    methods: [*matched, score-plus]
  photo-reduced-swapped: *reduced
  # This profile has no scorecards, so it needs the datasets and trains every row.
  photo-r50:
    notebooks: [16_evidence]
    methods: [*control, score-released, score]
  smoke:
    methods: [joint, sft, dkc, score]
    sweeps: {alpha: [0.75], beta: [0.5, 1], k: [5], s: [1]}
