# Generated from params.yaml and from the files that each notebook wrote. The stage `index` keeps it up to date.
# You may add stages, metrics and plots of your own, but not edit the generated ones. See docs/studies.md.
stages:
  datasets:
    cmd: python -m score.study.pipeline datasets demo
    always_changed: true
    outs:
    - build/demo/datasets.json: {cache: false}
  03_first_table:
    cmd: python -m score.study.pipeline notebook demo 03_first_table
    deps:
    - notebooks/03_first_table.ipynb
    - score
    - build/demo/datasets.json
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
    - build/demo/03_first_table.done: {cache: false}
    - build/demo/03_first_table.log.json: {cache: false}
    - figures/demo/table_01_core.csv: {cache: false, persist: true}
    - figures/demo/table_01_core.md: {cache: false, persist: true}
    - figures/demo/table_01_core.tex: {cache: false, persist: true}
  01_data:
    cmd: python -m score.study.pipeline notebook demo 01_data
    deps:
    - notebooks/01_data.ipynb
    - score
    - build/demo/datasets.json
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
    - build/demo/01_data.done: {cache: false}
    - build/demo/01_data.log.json: {cache: false}
    - figures/demo/table_10.csv: {cache: false, persist: true}
    - figures/demo/table_10.md: {cache: false, persist: true}
    - figures/demo/table_10.tex: {cache: false, persist: true}
    - figures/demo/figure_samples.png: {cache: false, persist: true}
    - figures/demo/figure_samples.pdf: {cache: false, persist: true}
    - figures/demo/figure_views.png: {cache: false, persist: true}
    - figures/demo/figure_views.pdf: {cache: false, persist: true}
  02_method:
    cmd: python -m score.study.pipeline notebook demo 02_method
    deps:
    - notebooks/02_method.ipynb
    - score
    - build/demo/datasets.json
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
    - build/demo/02_method.done: {cache: false}
    - build/demo/02_method.log.json: {cache: false}
    - figures/demo/figure_subprototypes.png: {cache: false, persist: true}
    - figures/demo/figure_subprototypes.pdf: {cache: false, persist: true}
  06_ablations:
    cmd: python -m score.study.pipeline notebook demo 06_ablations
    deps:
    - notebooks/06_ablations.ipynb
    - score
    - build/demo/datasets.json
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
    - build/demo/06_ablations.done: {cache: false}
    - build/demo/06_ablations.log.json: {cache: false}
    - figures/demo/table_03.csv: {cache: false, persist: true}
    - figures/demo/table_03.md: {cache: false, persist: true}
    - figures/demo/table_03.tex: {cache: false, persist: true}
    - figures/demo/table_03_gains.csv: {cache: false, persist: true}
    - figures/demo/table_03_gains.md: {cache: false, persist: true}
    - figures/demo/table_03_gains.tex: {cache: false, persist: true}
    - figures/demo/figure_05.png: {cache: false, persist: true}
    - figures/demo/figure_05.pdf: {cache: false, persist: true}
    - figures/demo/figure_06.png: {cache: false, persist: true}
    - figures/demo/figure_06.pdf: {cache: false, persist: true}
    - figures/demo/table_07.csv: {cache: false, persist: true}
    - figures/demo/table_07.md: {cache: false, persist: true}
    - figures/demo/table_07.tex: {cache: false, persist: true}
  04_training:
    cmd: python -m score.study.pipeline notebook demo 04_training
    deps:
    - notebooks/04_training.ipynb
    - score
    - build/demo/datasets.json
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
    - build/demo/04_training.done: {cache: false}
    - build/demo/04_training.log.json: {cache: false}
    - figures/demo/figure_losses.png: {cache: false, persist: true}
    - figures/demo/figure_losses.pdf: {cache: false, persist: true}
    - figures/demo/figure_fusion.png: {cache: false, persist: true}
    - figures/demo/figure_fusion.pdf: {cache: false, persist: true}
    - figures/demo/figure_04.png: {cache: false, persist: true}
    - figures/demo/figure_04.pdf: {cache: false, persist: true}
  05_orders:
    cmd: python -m score.study.pipeline notebook demo 05_orders
    deps:
    - notebooks/05_orders.ipynb
    - score
    - build/demo/datasets.json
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
    - build/demo/05_orders.done: {cache: false}
    - build/demo/05_orders.log.json: {cache: false}
    - figures/demo/order1.json: {cache: false, persist: true}
    - figures/demo/table_01.csv: {cache: false, persist: true}
    - figures/demo/table_01.md: {cache: false, persist: true}
    - figures/demo/table_01.tex: {cache: false, persist: true}
    - figures/demo/table_metrics.csv: {cache: false, persist: true}
    - figures/demo/table_metrics.md: {cache: false, persist: true}
    - figures/demo/table_metrics.tex: {cache: false, persist: true}
    - figures/demo/figure_cmc.png: {cache: false, persist: true}
    - figures/demo/figure_cmc.pdf: {cache: false, persist: true}
    - figures/demo/table_02.csv: {cache: false, persist: true}
    - figures/demo/table_02.md: {cache: false, persist: true}
    - figures/demo/table_02.tex: {cache: false, persist: true}
    - figures/demo/table_orders.csv: {cache: false, persist: true}
    - figures/demo/table_orders.md: {cache: false, persist: true}
    - figures/demo/table_orders.tex: {cache: false, persist: true}
    - figures/demo/table_06.csv: {cache: false, persist: true}
    - figures/demo/table_06.md: {cache: false, persist: true}
    - figures/demo/table_06.tex: {cache: false, persist: true}
  07_features:
    cmd: python -m score.study.pipeline notebook demo 07_features
    deps:
    - notebooks/07_features.ipynb
    - score
    - build/demo/datasets.json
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
    - build/demo/07_features.done: {cache: false}
    - build/demo/07_features.log.json: {cache: false}
    - figures/demo/figure_07.png: {cache: false, persist: true}
    - figures/demo/figure_07.pdf: {cache: false, persist: true}
    - figures/demo/figure_08.png: {cache: false, persist: true}
    - figures/demo/figure_08.pdf: {cache: false, persist: true}
    - figures/demo/table_outfits.csv: {cache: false, persist: true}
    - figures/demo/table_outfits.md: {cache: false, persist: true}
    - figures/demo/table_outfits.tex: {cache: false, persist: true}
    - figures/demo/figure_rankings.png: {cache: false, persist: true}
    - figures/demo/figure_rankings.pdf: {cache: false, persist: true}
    - figures/demo/figure_saliency.png: {cache: false, persist: true}
    - figures/demo/figure_saliency.pdf: {cache: false, persist: true}
    - figures/demo/table_clothes.csv: {cache: false, persist: true}
    - figures/demo/table_clothes.md: {cache: false, persist: true}
    - figures/demo/table_clothes.tex: {cache: false, persist: true}
    - figures/demo/table_clothes_differences.csv: {cache: false, persist: true}
    - figures/demo/table_clothes_differences.md: {cache: false, persist: true}
    - figures/demo/table_clothes_differences.tex: {cache: false, persist: true}
  08_forgetting:
    cmd: python -m score.study.pipeline notebook demo 08_forgetting
    deps:
    - notebooks/08_forgetting.ipynb
    - score
    - build/demo/datasets.json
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
    - build/demo/08_forgetting.done: {cache: false}
    - build/demo/08_forgetting.log.json: {cache: false}
    - figures/demo/figure_forgetting.png: {cache: false, persist: true}
    - figures/demo/figure_forgetting.pdf: {cache: false, persist: true}
    - figures/demo/table_08.csv: {cache: false, persist: true}
    - figures/demo/table_08.md: {cache: false, persist: true}
    - figures/demo/table_08.tex: {cache: false, persist: true}
    - figures/demo/figure_unseen.png: {cache: false, persist: true}
    - figures/demo/figure_unseen.pdf: {cache: false, persist: true}
    - figures/demo/table_08_all.csv: {cache: false, persist: true}
    - figures/demo/table_08_all.md: {cache: false, persist: true}
    - figures/demo/table_08_all.tex: {cache: false, persist: true}
  09_costs:
    cmd: python -m score.study.pipeline notebook demo 09_costs
    deps:
    - notebooks/09_costs.ipynb
    - score
    - build/demo/datasets.json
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
    - build/demo/09_costs.done: {cache: false}
    - build/demo/09_costs.log.json: {cache: false}
    - figures/demo/table_09_methods.csv: {cache: false, persist: true}
    - figures/demo/table_09_methods.md: {cache: false, persist: true}
    - figures/demo/table_09_methods.tex: {cache: false, persist: true}
    - figures/demo/table_09.csv: {cache: false, persist: true}
    - figures/demo/table_09.md: {cache: false, persist: true}
    - figures/demo/table_09.tex: {cache: false, persist: true}
  10_cloth_consistent:
    cmd: python -m score.study.pipeline notebook demo 10_cloth_consistent
    deps:
    - notebooks/10_cloth_consistent.ipynb
    - score
    - build/demo/datasets.json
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
    - build/demo/10_cloth_consistent.done: {cache: false}
    - build/demo/10_cloth_consistent.log.json: {cache: false}
    - figures/demo/table_04.csv: {cache: false, persist: true}
    - figures/demo/table_04.md: {cache: false, persist: true}
    - figures/demo/table_04.tex: {cache: false, persist: true}
    - figures/demo/table_05.csv: {cache: false, persist: true}
    - figures/demo/table_05.md: {cache: false, persist: true}
    - figures/demo/table_05.tex: {cache: false, persist: true}
    - figures/demo/table_orders_consistent.csv: {cache: false, persist: true}
    - figures/demo/table_orders_consistent.md: {cache: false, persist: true}
    - figures/demo/table_orders_consistent.tex: {cache: false, persist: true}
  11_score_plus:
    cmd: python -m score.study.pipeline notebook demo 11_score_plus
    deps:
    - notebooks/11_score_plus.ipynb
    - score
    - build/demo/datasets.json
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
    - build/demo/11_score_plus.done: {cache: false}
    - build/demo/11_score_plus.log.json: {cache: false}
    - figures/demo/table_plus.csv: {cache: false, persist: true}
    - figures/demo/table_plus.md: {cache: false, persist: true}
    - figures/demo/table_plus.tex: {cache: false, persist: true}
    - figures/demo/table_plus_gains.csv: {cache: false, persist: true}
    - figures/demo/table_plus_gains.md: {cache: false, persist: true}
    - figures/demo/table_plus_gains.tex: {cache: false, persist: true}
    - figures/demo/table_plus_ingredients.csv: {cache: false, persist: true}
    - figures/demo/table_plus_ingredients.md: {cache: false, persist: true}
    - figures/demo/table_plus_ingredients.tex: {cache: false, persist: true}
  15_galleries:
    cmd: python -m score.study.pipeline notebook demo 15_galleries
    deps:
    - notebooks/15_galleries.ipynb
    - score
    - build/demo/datasets.json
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
    - build/demo/15_galleries.done: {cache: false}
    - build/demo/15_galleries.log.json: {cache: false}
    - figures/demo/table_once.csv: {cache: false, persist: true}
    - figures/demo/table_once.md: {cache: false, persist: true}
    - figures/demo/table_once.tex: {cache: false, persist: true}
  16_evidence:
    cmd: python -m score.study.pipeline notebook demo 16_evidence
    deps:
    - notebooks/16_evidence.ipynb
    - score
    - build/demo/datasets.json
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
    - build/demo/16_evidence.done: {cache: false}
    - build/demo/16_evidence.log.json: {cache: false}
    - figures/demo/evidence.json: {cache: false, persist: true}
    - figures/demo/curves_stages.csv: {cache: false, persist: true}
    - figures/demo/curves_cmc.csv: {cache: false, persist: true}
    - figures/demo/table_evidence.csv: {cache: false, persist: true}
    - figures/demo/table_evidence.md: {cache: false, persist: true}
    - figures/demo/table_evidence.tex: {cache: false, persist: true}
    - figures/demo/figure_evidence_stages.png: {cache: false, persist: true}
    - figures/demo/figure_evidence_stages.pdf: {cache: false, persist: true}
    - figures/demo/table_evidence_gains.csv: {cache: false, persist: true}
    - figures/demo/table_evidence_gains.md: {cache: false, persist: true}
    - figures/demo/table_evidence_gains.tex: {cache: false, persist: true}
    - figures/demo/figure_evidence_gains.png: {cache: false, persist: true}
    - figures/demo/figure_evidence_gains.pdf: {cache: false, persist: true}
  figures/demo/table_01_core.csv:
    cmd: test -f figures/demo/table_01_core.csv
    deps:
    - build/demo/03_first_table.done
  figures/demo/table_10.csv:
    cmd: test -f figures/demo/table_10.csv
    deps:
    - build/demo/01_data.done
  figures/demo/figure_samples.png:
    cmd: test -f figures/demo/figure_samples.png
    deps:
    - build/demo/01_data.done
  figures/demo/figure_views.png:
    cmd: test -f figures/demo/figure_views.png
    deps:
    - build/demo/01_data.done
  figures/demo/figure_subprototypes.png:
    cmd: test -f figures/demo/figure_subprototypes.png
    deps:
    - build/demo/02_method.done
  figures/demo/table_03.csv:
    cmd: test -f figures/demo/table_03.csv
    deps:
    - build/demo/06_ablations.done
  figures/demo/table_03_gains.csv:
    cmd: test -f figures/demo/table_03_gains.csv
    deps:
    - build/demo/06_ablations.done
  figures/demo/figure_05.png:
    cmd: test -f figures/demo/figure_05.png
    deps:
    - build/demo/06_ablations.done
  figures/demo/figure_06.png:
    cmd: test -f figures/demo/figure_06.png
    deps:
    - build/demo/06_ablations.done
  figures/demo/table_07.csv:
    cmd: test -f figures/demo/table_07.csv
    deps:
    - build/demo/06_ablations.done
  figures/demo/figure_losses.png:
    cmd: test -f figures/demo/figure_losses.png
    deps:
    - build/demo/04_training.done
  figures/demo/figure_fusion.png:
    cmd: test -f figures/demo/figure_fusion.png
    deps:
    - build/demo/04_training.done
  figures/demo/figure_04.png:
    cmd: test -f figures/demo/figure_04.png
    deps:
    - build/demo/04_training.done
  figures/demo/table_01.csv:
    cmd: test -f figures/demo/table_01.csv
    deps:
    - build/demo/05_orders.done
  figures/demo/table_metrics.csv:
    cmd: test -f figures/demo/table_metrics.csv
    deps:
    - build/demo/05_orders.done
  figures/demo/figure_cmc.png:
    cmd: test -f figures/demo/figure_cmc.png
    deps:
    - build/demo/05_orders.done
  figures/demo/table_02.csv:
    cmd: test -f figures/demo/table_02.csv
    deps:
    - build/demo/05_orders.done
  figures/demo/table_orders.csv:
    cmd: test -f figures/demo/table_orders.csv
    deps:
    - build/demo/05_orders.done
  figures/demo/table_06.csv:
    cmd: test -f figures/demo/table_06.csv
    deps:
    - build/demo/05_orders.done
  figures/demo/figure_07.png:
    cmd: test -f figures/demo/figure_07.png
    deps:
    - build/demo/07_features.done
  figures/demo/figure_08.png:
    cmd: test -f figures/demo/figure_08.png
    deps:
    - build/demo/07_features.done
  figures/demo/table_outfits.csv:
    cmd: test -f figures/demo/table_outfits.csv
    deps:
    - build/demo/07_features.done
  figures/demo/figure_rankings.png:
    cmd: test -f figures/demo/figure_rankings.png
    deps:
    - build/demo/07_features.done
  figures/demo/figure_saliency.png:
    cmd: test -f figures/demo/figure_saliency.png
    deps:
    - build/demo/07_features.done
  figures/demo/table_clothes.csv:
    cmd: test -f figures/demo/table_clothes.csv
    deps:
    - build/demo/07_features.done
  figures/demo/table_clothes_differences.csv:
    cmd: test -f figures/demo/table_clothes_differences.csv
    deps:
    - build/demo/07_features.done
  figures/demo/figure_forgetting.png:
    cmd: test -f figures/demo/figure_forgetting.png
    deps:
    - build/demo/08_forgetting.done
  figures/demo/table_08.csv:
    cmd: test -f figures/demo/table_08.csv
    deps:
    - build/demo/08_forgetting.done
  figures/demo/figure_unseen.png:
    cmd: test -f figures/demo/figure_unseen.png
    deps:
    - build/demo/08_forgetting.done
  figures/demo/table_08_all.csv:
    cmd: test -f figures/demo/table_08_all.csv
    deps:
    - build/demo/08_forgetting.done
  figures/demo/table_09_methods.csv:
    cmd: test -f figures/demo/table_09_methods.csv
    deps:
    - build/demo/09_costs.done
  figures/demo/table_09.csv:
    cmd: test -f figures/demo/table_09.csv
    deps:
    - build/demo/09_costs.done
  figures/demo/table_04.csv:
    cmd: test -f figures/demo/table_04.csv
    deps:
    - build/demo/10_cloth_consistent.done
  figures/demo/table_05.csv:
    cmd: test -f figures/demo/table_05.csv
    deps:
    - build/demo/10_cloth_consistent.done
  figures/demo/table_orders_consistent.csv:
    cmd: test -f figures/demo/table_orders_consistent.csv
    deps:
    - build/demo/10_cloth_consistent.done
  figures/demo/table_plus.csv:
    cmd: test -f figures/demo/table_plus.csv
    deps:
    - build/demo/11_score_plus.done
  figures/demo/table_plus_gains.csv:
    cmd: test -f figures/demo/table_plus_gains.csv
    deps:
    - build/demo/11_score_plus.done
  figures/demo/table_plus_ingredients.csv:
    cmd: test -f figures/demo/table_plus_ingredients.csv
    deps:
    - build/demo/11_score_plus.done
  figures/demo/table_once.csv:
    cmd: test -f figures/demo/table_once.csv
    deps:
    - build/demo/15_galleries.done
  figures/demo/curves_stages.csv:
    cmd: test -f figures/demo/curves_stages.csv
    deps:
    - build/demo/16_evidence.done
  figures/demo/curves_cmc.csv:
    cmd: test -f figures/demo/curves_cmc.csv
    deps:
    - build/demo/16_evidence.done
  figures/demo/table_evidence.csv:
    cmd: test -f figures/demo/table_evidence.csv
    deps:
    - build/demo/16_evidence.done
  figures/demo/figure_evidence_stages.png:
    cmd: test -f figures/demo/figure_evidence_stages.png
    deps:
    - build/demo/16_evidence.done
  figures/demo/table_evidence_gains.csv:
    cmd: test -f figures/demo/table_evidence_gains.csv
    deps:
    - build/demo/16_evidence.done
  figures/demo/figure_evidence_gains.png:
    cmd: test -f figures/demo/figure_evidence_gains.png
    deps:
    - build/demo/16_evidence.done
  index:
    cmd: python -m score.study.pipeline index demo
    deps:
    - build/demo/datasets.json
    - build/demo/03_first_table.log.json
    - build/demo/01_data.log.json
    - build/demo/02_method.log.json
    - build/demo/06_ablations.log.json
    - build/demo/04_training.log.json
    - build/demo/05_orders.log.json
    - build/demo/07_features.log.json
    - build/demo/08_forgetting.log.json
    - build/demo/09_costs.log.json
    - build/demo/10_cloth_consistent.log.json
    - build/demo/11_score_plus.log.json
    - build/demo/15_galleries.log.json
    - build/demo/16_evidence.log.json
    params:
    - notebooks
    - profiles
    outs:
    - figures/demo/README.md: {cache: false, persist: true}
    - figures/demo/tables.tex: {cache: false, persist: true}
metrics:
- figures/demo/order1.json
- figures/demo/evidence.json
plots:
- figures/demo/curves_stages.csv:
    x: stage
    y: mAP
    title: mAP on the datasets trained on so far
    template: rows
- figures/demo/curves_cmc.csv:
    x: rank
    y: accuracy
    title: CMC after the last stage
    template: rows
