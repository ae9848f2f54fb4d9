defaults:
  - sector: even
  - _self_

sites: 8
steps: 100
# Hydra fills in ${...} before projdsl sees the string.
projector: marshall |> ${sector.symmetries}
