# Generated from params.yaml and from the files that each notebook wrote. The stage `index` keeps it up to date.
# You may add stages, metrics and plots of your own, but not edit the generated ones. See docs/studies.md.
stages:
  datasets:
    cmd: python -m score.study.pipeline datasets photo-vit-swapped
    always_changed: true
    outs:
    - build/photo-vit-swapped/datasets.json: {cache: false}
    wdir: ../..
  16_evidence:
    cmd: python -m score.study.pipeline notebook photo-vit-swapped 16_evidence
    deps:
    - notebooks/16_evidence.ipynb
    - score
    - build/photo-vit-swapped/datasets.json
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
    - build/photo-vit-swapped/16_evidence.done: {cache: false}
    - build/photo-vit-swapped/16_evidence.log.json: {cache: false}
    - figures/photo-vit-swapped/evidence.json: {cache: false, persist: true}
    - figures/photo-vit-swapped/curves_stages.csv: {cache: false, persist: true}
    - figures/photo-vit-swapped/curves_cmc.csv: {cache: false, persist: true}
    - figures/photo-vit-swapped/table_evidence.csv: {cache: false, persist: true}
    - figures/photo-vit-swapped/table_evidence.md: {cache: false, persist: true}
    - figures/photo-vit-swapped/table_evidence.tex: {cache: false, persist: true}
    - figures/photo-vit-swapped/figure_evidence_stages.png: {cache: false, persist: true}
    - figures/photo-vit-swapped/figure_evidence_stages.pdf: {cache: false, persist: true}
    - figures/photo-vit-swapped/table_evidence_gains.csv: {cache: false, persist: true}
    - figures/photo-vit-swapped/table_evidence_gains.md: {cache: false, persist: true}
    - figures/photo-vit-swapped/table_evidence_gains.tex: {cache: false, persist: true}
    - figures/photo-vit-swapped/figure_evidence_gains.png: {cache: false, persist: true}
    - figures/photo-vit-swapped/figure_evidence_gains.pdf: {cache: false, persist: true}
    - figures/photo-vit-swapped/table_evidence_matched.csv: {cache: false, persist: true}
    - figures/photo-vit-swapped/table_evidence_matched.md: {cache: false, persist: true}
    - figures/photo-vit-swapped/table_evidence_matched.tex: {cache: false, persist: true}
    wdir: ../..
  index:
    cmd: python -m score.study.pipeline index photo-vit-swapped
    deps:
    - build/photo-vit-swapped/datasets.json
    - build/photo-vit-swapped/16_evidence.log.json
    params:
    - notebooks
    - profiles
    outs:
    - figures/photo-vit-swapped/README.md: {cache: false, persist: true}
    - figures/photo-vit-swapped/tables.tex: {cache: false, persist: true}
    wdir: ../..
metrics:
- ../../figures/photo-vit-swapped/evidence.json
plots:
- ../../figures/photo-vit-swapped/curves_stages.csv:
    x: stage
    y: mAP
    title: mAP on the datasets trained on so far
    template: rows
- ../../figures/photo-vit-swapped/curves_cmc.csv:
    x: rank
    y: accuracy
    title: CMC after the last stage
    template: rows
