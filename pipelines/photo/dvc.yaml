# Generated from params.yaml and from the files that each notebook wrote. The stage `index` keeps it up to date.
# You may add stages, metrics and plots of your own, but not edit the generated ones. See docs/studies.md.
stages:
  datasets:
    cmd: python -m score.study.pipeline datasets photo
    always_changed: true
    outs:
    - build/photo/datasets.json: {cache: false}
    wdir: ../..
  16_evidence:
    cmd: python -m score.study.pipeline notebook photo 16_evidence
    deps:
    - notebooks/16_evidence.ipynb
    - score
    - build/photo/datasets.json
    params:
    - methods
    - rival
    - ablations
    - sweeps
    - seeds
    - ablation_seeds
    - settings
    - profiles
    outs:
    - build/photo/16_evidence.done: {cache: false}
    - build/photo/16_evidence.log.json: {cache: false}
    - figures/photo/evidence.json: {cache: false, persist: true}
    - figures/photo/curves_stages.csv: {cache: false, persist: true}
    - figures/photo/curves_cmc.csv: {cache: false, persist: true}
    - figures/photo/table_evidence.csv: {cache: false, persist: true}
    - figures/photo/table_evidence.md: {cache: false, persist: true}
    - figures/photo/table_evidence.tex: {cache: false, persist: true}
    - figures/photo/figure_evidence_stages.png: {cache: false, persist: true}
    - figures/photo/figure_evidence_stages.pdf: {cache: false, persist: true}
    - figures/photo/table_evidence_gains.csv: {cache: false, persist: true}
    - figures/photo/table_evidence_gains.md: {cache: false, persist: true}
    - figures/photo/table_evidence_gains.tex: {cache: false, persist: true}
    - figures/photo/figure_evidence_gains.png: {cache: false, persist: true}
    - figures/photo/figure_evidence_gains.pdf: {cache: false, persist: true}
    - figures/photo/table_evidence_matched.csv: {cache: false, persist: true}
    - figures/photo/table_evidence_matched.md: {cache: false, persist: true}
    - figures/photo/table_evidence_matched.tex: {cache: false, persist: true}
    wdir: ../..
  index:
    cmd: python -m score.study.pipeline index photo
    deps:
    - build/photo/datasets.json
    - build/photo/16_evidence.log.json
    params:
    - notebooks
    - profiles
    outs:
    - figures/photo/README.md: {cache: false, persist: true}
    - figures/photo/tables.tex: {cache: false, persist: true}
    wdir: ../..
metrics:
- ../../figures/photo/evidence.json
plots:
- ../../figures/photo/curves_stages.csv:
    x: stage
    y: mAP
    title: mAP on the datasets trained on so far
    template: rows
- ../../figures/photo/curves_cmc.csv:
    x: rank
    y: accuracy
    title: CMC after the last stage
    template: rows
