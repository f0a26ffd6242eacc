# A profile is a set of dataset orders (`streams`) and the settings that differ from the paper's. See docs/settings.md.

paper:
  about: Measured on the real benchmarks
  streams:
    order1: [market1501, ltcc, prcc, msmt17, cuhk03]
    order2: [msmt17, prcc, market1501, cuhk03, ltcc]
    consistent1: [market1501, cuhksysu, duke, msmt17, cuhk03]
    consistent2: [duke, msmt17, market1501, cuhksysu, cuhk03]
  unseen: [viper, prid2011, grid, ilids, cuhk01, cuhk02, sensereid]
  settings: {}
  recipes:
    # The authors' own optimizers and schedules. LSTKC, DKP and DASK use the shared ones.
    lwf: &adam
      optimizer: adam
      lr: 0.00035
      weight_decay: 0.0005
      epochs: 50
      later_epochs: 50
      epoch_steps: 150
      schedule: stream
      warmup_epochs: 0
      decay_epoch: 25
    aka: *adam
    patchkd: {<<: *adam, second_decay_epoch: 35}
    # The authors' own batch shapes.
    lstkc++: {people_per_batch: 8, images_per_person: 8}
    dkp++: {people_per_batch: 16}
    # No source gives re-identification hyperparameters for these three, so they use the demo profile's.
    spd: {scale: 0.2}
    praka: {temperature: 1, scale: 0.04}
    fcs: {temperature: 1, scale: 0.04}

photo:
  about: &photographs Measured on real photographs; the changes of clothes are simulated by tinted garments
  streams: &photo
    order1: [market1501, market-changed, ward-changed, cuhk03-part]
    order2: [cuhk03-part, ward-changed, market1501, market-changed]
    consistent1: [market1501, cuhk03-part]
    consistent2: [cuhk03-part, market1501]
  unseen: &photo-unseen [caviar, pku-part]
  settings:
    backbone: resnet18.tv_in1k
    height: 128
    width: 64
    people_per_batch: 16
    epochs: 20
    later_epochs: 8
    epoch_steps: 20
    lr: 0.015
    schedule: cosine
    warmup_epochs: 1
  recipes:
    score-released: {purifying: false}
    score-plus: &plus-photo {exposure: 0}
    joint-plus: *plus-photo
    lstkc++: {unit_triplet: true}
    dask: {unit_triplet: true, scale: 0.04}
    lwf: {unit_triplet: true}
    patchkd: {unit_triplet: true, scale: 0.2}
    aka: {unit_triplet: true}
    crl: {unit_triplet: true}
    spd: {scale: 0.2}
    prd: {scale: 0.2}
    praka: {temperature: 1, scale: 0.04}
    fcs: {temperature: 1, scale: 0.04}

# A transformer backbone has its own optimizer settings: see TRANSFORMER_SETTINGS in config/settings.py.
photo-vit:
  base: photo
  settings: {backbone: vit_small_patch14_dinov2.lvd142m, height: 126, width: 70, warmup_epochs: 2}
  recipes:
    joint-plus: &plus-tall
      <<: &plus-vit {exposure: 0.2, head_rate: 1}
      # More patches, a third of which are dropped in training, so a step costs the same as at the profile's size.
      height: 182
      dropping: 0.33
      erasing: 0
      pace: 1.7
    score-plus: {<<: *plus-tall, memory: 0.3, retention: 1}
  transformer_recipes:
    score-plus: &gentle {lr: 0.0001}
    joint-plus: *gentle

# The default for a user's own photographs. See docs/own-photos.md.
own-photos:
  base: photo-vit
  method: score-plus
  streams: {order1: []}
  settings: {epochs: 4, later_epochs: 2, warmup_epochs: 1, reference_images: 1200}
  recipes:
    score-plus: &plus-own {dropping: 0}  # only a ViT has patches to drop
    joint-plus: *plus-own
  transformer_recipes:
    score-plus: &plus-own-vit {<<: *gentle, dropping: 0.33}
    joint-plus: *plus-own-vit

# A short recipe for the paper's first-stage accuracy. See docs/performance.md.
first-stage:
  base: photo-vit
  about: Measured on the real Market-1501
  method: score-plus
  streams: {order1: [market1501]}
  recipes:
    score-plus: &plus-first {exposure: 0, pace: 1.2, statistics_images: 4}
    joint-plus: *plus-first
  transformer_recipes:
    score-plus: &plus-first-vit {lr: 0.00015}
    joint-plus: *plus-first-vit

# The paper's backbone, input size and recipes with half its schedule, on the photo stream.
photo-r50:
  base: paper
  about: *photographs
  streams: *photo
  unseen: *photo-unseen
  settings: {epochs: 40, later_epochs: 30, warmup_epochs: 5, decay_epoch: 15}

# A profile that sets `streams` inherits neither `about` nor `unseen`.
photo-swapped: &swapped
  base: photo
  about: Measured on real photographs; the changes of clothes are simulated by garments pasted from other identities
  streams:
    <<: *photo
    order1: [market1501, market-swapped, ward-swapped, cuhk03-part]
    order2: [cuhk03-part, ward-swapped, market1501, market-swapped]
  unseen: *photo-unseen

photo-vit-swapped:
  <<: *swapped
  base: photo-vit

# A recipe for comparing settings on a CPU. It is evaluated on validation identities. See docs/score-plus.md.
photo-reduced:
  base: photo-vit
  settings: {height: 112, width: 42, epochs: 27, later_epochs: 9, epoch_steps: 8, later_rate: 0.5, validation: 0.3}
  recipes:
    score-plus: &plus-reduced {height: 112, pace: 1, statistics_images: 4}
    joint-plus: *plus-reduced
  transformer_recipes: {}

photo-reduced-swapped:
  <<: *swapped
  base: photo-reduced

paper-vit:  # not run yet
  base: paper
  settings: {backbone: vit_base_patch14_dinov2.lvd142m, height: 252, width: 126}
  recipes:
    score-plus: {<<: *plus-vit, retention: 1}
    joint-plus: *plus-vit

demo:
  about: Synthetic drawn pedestrians; not comparable with the paper
  streams: &synthetic
    order1: [synthetic-market, synthetic-office, synthetic-lobby, synthetic-street, synthetic-campus]
    order2: [synthetic-street, synthetic-lobby, synthetic-market, synthetic-campus, synthetic-office]
    consistent1: [synthetic-market, synthetic-mall, synthetic-quad, synthetic-street, synthetic-campus]
    consistent2: [synthetic-quad, synthetic-street, synthetic-market, synthetic-mall, synthetic-campus]
  unseen: &held-out [synthetic-park, synthetic-subway]
  synthetic_people: 100
  settings:
    backbone: tiny
    weights: none
    threads: 1
    height: 48
    width: 24
    people_per_batch: 16
    epochs: 10
    later_epochs: 5
    epoch_steps: 16
    lr: 0.05
    schedule: cosine
    warmup_epochs: 1
  recipes:
    score-released: {purifying: false}
    lstkc++: {unit_triplet: true}
    dkp++: {scale: 0.2}
    dask: {unit_triplet: true, scale: 0.04}
    bi-c2r: {scale: 0.2}
    lwf: {unit_triplet: true, scale: 0.2}
    patchkd: {unit_triplet: true, scale: 0.2}
    aka: {unit_triplet: true, scale: 0.2}
    crl: {unit_triplet: true}
    spd: {scale: 0.2}
    praka: {temperature: 1, scale: 0.04}
    fcs: {temperature: 1, scale: 0.04}

smoke:
  about: Synthetic drawn pedestrians, a few steps; for tests only
  streams: *synthetic
  unseen: *held-out
  synthetic_people: 6
  settings:
    backbone: tiny
    weights: none
    threads: 1
    height: 16
    width: 8
    people_per_batch: 4
    epochs: 2
    later_epochs: 1
    epoch_steps: 2
    lr: 0.02
    schedule: cosine
    warmup_epochs: 0
