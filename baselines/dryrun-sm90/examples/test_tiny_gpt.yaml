format: 2
torch: 2.14.1
plugin: 0.2.0
card: "NVIDIA H100 80GB HBM3"
tests:
  test_predict:
    peak: 4734976
    unreleased: 0
    unreleased_count: 0
    peak_sites:
      examples/tiny_gpt.py::forward: 4734976
    reserved_peak: 27262976
    fixtures:
      model: {peak: 3691520, held: 3691520, unreleased: 0}
      tokens: {peak: 4096, held: 4096, unreleased: 0}
  test_regions:
    peak: 23314432
    unreleased: 0
    unreleased_count: 0
    peak_sites:
      examples/tiny_gpt.py::forward: 14991360
      examples/tiny_gpt.py::next_token_loss: 8323072
    regions:
      inference: {peak: 4734976}
      training: {peak: 23314432}
    reserved_peak: 33554432
    fixtures:
      model: {peak: 3691520, held: 3691520, unreleased: 0}
      tokens: {peak: 4096, held: 4096, unreleased: 0}
  test_steady_state:
    peak: 30697472
    unreleased: 0
    unreleased_count: 0
    peak_sites:
      examples/tiny_gpt.py::forward: 14991360
      examples/tiny_gpt.py::next_token_loss: 8323072
      examples/tiny_gpt.py::train_step: 7383040
    reserved_peak: 44040192
    fixtures:
      model: {peak: 3691520, held: 3691520, unreleased: 0}
      tokens: {peak: 4096, held: 4096, unreleased: 0}
  test_train_step:
    peak: 23314432
    unreleased: 0
    unreleased_count: 0
    peak_sites:
      examples/tiny_gpt.py::forward: 14991360
      examples/tiny_gpt.py::next_token_loss: 8323072
    reserved_peak: 37748736
    fixtures:
      model: {peak: 3691520, held: 3691520, unreleased: 0}
      tokens: {peak: 4096, held: 4096, unreleased: 0}
