format: 2
torch: 2.14.1
threads: 2
plugin: 0.2.0
tests:
  test_predict:
    peak: 4734976
    unreleased: 0
    unreleased_count: 0
    peak_sites:
      examples/tiny_gpt.py::forward: 4734976
    fixtures:
      model: {peak: 3691520, held: 3691520, unreleased: 0}
      tokens: {peak: 4096, held: 4096, unreleased: 0}
  test_regions:
    peak: 23314448
    unreleased: 0
    unreleased_count: 0
    peak_sites:
      examples/tiny_gpt.py::forward: 14991376
      examples/tiny_gpt.py::next_token_loss: 8323072
    regions:
      inference: {peak: 4734976}
      training: {peak: 23314448}
    fixtures:
      model: {peak: 3691520, held: 3691520, unreleased: 0}
      tokens: {peak: 4096, held: 4096, unreleased: 0}
  test_steady_state:
    peak: 30697596
    unreleased: 0
    unreleased_count: 0
    peak_sites:
      examples/tiny_gpt.py::forward: 14991376
      examples/tiny_gpt.py::next_token_loss: 8323072
      examples/tiny_gpt.py::train_step: 7383148
    fixtures:
      model: {peak: 3691520, held: 3691520, unreleased: 0}
      tokens: {peak: 4096, held: 4096, unreleased: 0}
  test_train_step:
    peak: 23314448
    unreleased: 0
    unreleased_count: 0
    peak_sites:
      examples/tiny_gpt.py::forward: 14991376
      examples/tiny_gpt.py::next_token_loss: 8323072
    fixtures:
      model: {peak: 3691520, held: 3691520, unreleased: 0}
      tokens: {peak: 4096, held: 4096, unreleased: 0}
