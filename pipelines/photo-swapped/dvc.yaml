# Generated from params.yaml and from the files that each notebook wrote. The stage `index` keeps it up to date.
# You may add stages, metrics and plots of your own, but not edit the generated ones. See docs/studies.md.
stages:
  datasets:
    cmd: python -m score.study.pipeline datasets photo-swapped
    always_changed: true
    outs:
    - build/photo-swapped/datasets.json: {cache: false}
    wdir: ../..
  16_evidence:
    cmd: python -m score.study.pipeline notebook photo-swapped 16_evidence
    deps:
    - notebooks/16_evidence.ipynb
    - score
    - build/photo-swapped/datasets.json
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
    - build/photo-swapped/16_evidence.done: {cache: false}
    - build/photo-swapped/16_evidence.log.json: {cache: false}
    - figures/photo-swapped/evidence.json: {cache: false, persist: true}
    - figures/photo-swapped/curves_stages.csv: {cache: false, persist: true}
    - figures/photo-swapped/curves_cmc.csv: {cache: false, persist: true}
    - figures/photo-swapped/table_evidence.csv: {cache: false, persist: true}
    - figures/photo-swapped/table_evidence.md: {cache: false, persist: true}
    - figures/photo-swapped/table_evidence.tex: {cache: false, persist: true}
    - figures/photo-swapped/figure_evidence_stages.png: {cache: false, persist: true}
    - figures/photo-swapped/figure_evidence_stages.pdf: {cache: false, persist: true}
    - figures/photo-swapped/table_evidence_gains.csv: {cache: false, persist: true}
    - figures/photo-swapped/table_evidence_gains.md: {cache: false, persist: true}
    - figures/photo-swapped/table_evidence_gains.tex: {cache: false, persist: true}
    - figures/photo-swapped/figure_evidence_gains.png: {cache: false, persist: true}
    - figures/photo-swapped/figure_evidence_gains.pdf: {cache: false, persist: true}
    - figures/photo-swapped/table_evidence_matched.csv: {cache: false, persist: true}
    - figures/photo-swapped/table_evidence_matched.md: {cache: false, persist: true}
    - figures/photo-swapped/table_evidence_matched.tex: {cache: false, persist: true}
    wdir: ../..
  index:
    cmd: python -m score.study.pipeline index photo-swapped
    deps:
    - build/photo-swapped/datasets.json
    - build/photo-swapped/16_evidence.log.json
    params:
    - notebooks
    - profiles
    outs:
    - figures/photo-swapped/README.md: {cache: false, persist: true}
    - figures/photo-swapped/tables.tex: {cache: false, persist: true}
    wdir: ../..
metrics:
- ../../figures/photo-swapped/evidence.json
plots:
- ../../figures/photo-swapped/curves_stages.csv:
    x: stage
    y: mAP
    title: mAP on the datasets trained on so far
    template: rows
- ../../figures/photo-swapped/curves_cmc.csv:
    x: rank
    y: accuracy
    title: CMC after the last stage
    template: rows
