format: 3
torch: 2.14.1
plugin: 0.4.0
card: "NVIDIA H100 80GB HBM3"
tests:
  test_predict:
    peak: 4734976
    unreleased: 0
    unreleased_count: 0
    peak_sites:
      examples/tiny_gpt.py::Attention.forward: 3948544
      examples/tiny_gpt.py::Block.forward: 524288
      examples/tiny_gpt.py::TinyGPT.forward: 262144
    reserved_peak: 27262976
    peak_lines: {x61274523: 262144, x6127ec53: 262144, x66740c47: 1048576, x66743231: 2097152, x66748eb6: 786432, x6674c990: 16384, xdacabf7a: 262144}
    kinds: {temporaries: 4734976}
    modules: {Attention: 3948544, Block: 524288, TinyGPT: 262144}
    allocated: 24461344
    area: 118808608
    functions:
      examples/tiny_gpt.py::Attention.forward: {peak: 3948544, allocated: 13172736, kept: 262144, lines: {x0c47: 1048576, x3231: 2097152, x8eb6: 786432, xc990: 16384}}
      examples/tiny_gpt.py::Block.forward: {peak: 4472832, allocated: 20004864, kept: 528384, lines: {x4523: 262144, xec53: 4210688}}
      examples/tiny_gpt.py::TinyGPT.forward: {peak: 4734976, allocated: 24461312, lines: {xbf7a: 4734976}}
      examples/tiny_gpt.py::predict: {peak: 4734976, allocated: 24461344, lines: {x04e7: 4734976}}
    fixtures:
      model:
        peak: 3691520
        unreleased: 0
        held: 3691520
        held_sites:
          examples/test_tiny_gpt.py::model: 3691520
        reserved_peak: 4194304
        held_lines: {xa84222a8: 3691520}
        kinds: {weights: 3691520}
        allocated: 3691520
        area: 50267136
      tokens:
        peak: 4096
        unreleased: 0
        held: 4096
        held_sites:
          examples/test_tiny_gpt.py::tokens: 4096
        reserved_peak: 2097152
        held_lines: {x6c9890e5: 4096}
        allocated: 4096
        area: 4096
  test_regions:
    peak: 23314432
    unreleased: 0
    unreleased_count: 0
    peak_sites:
      examples/tiny_gpt.py::Attention.forward: 4227072
      examples/tiny_gpt.py::Block.forward: 6307840
      examples/tiny_gpt.py::TinyGPT.forward: 4456448
      examples/tiny_gpt.py::next_token_loss: 8323072
    regions:
      inference: {peak: 4734976, peak_sites: {"examples/tiny_gpt.py::Attention.forward": 3948544, "examples/tiny_gpt.py::Block.forward": 524288, "examples/tiny_gpt.py::TinyGPT.forward": 262144}, reserved_peak: 27262976, peak_lines: {x61274523: 262144, x6127ec53: 262144, x66740c47: 1048576, x66743231: 2097152, x66748eb6: 786432, x6674c990: 16384, xdacabf7a: 262144}, kinds: {temporaries: 4734976}, modules: {Attention: 3948544, Block: 524288, TinyGPT: 262144}}
      training: {peak: 23314432, peak_sites: {"examples/tiny_gpt.py::Attention.forward": 4227072, "examples/tiny_gpt.py::Block.forward": 6307840, "examples/tiny_gpt.py::TinyGPT.forward": 4456448, "examples/tiny_gpt.py::next_token_loss": 8323072}, reserved_peak: 33554432, peak_lines: {x61274523: 5251072, x6127ec53: 1056768, x66740c47: 1048576, x66743231: 2097152, x66748818: 1048576, x6674c990: 32768, x90f42524: 8323072, xdacabf7a: 4456448}, kinds: {activations: 14991360, other: 8323072}, modules: {Attention: 4227072, Block: 6307840, TinyGPT: 4456448}}
    reserved_peak: 33554432
    peak_lines: {x61274523: 5251072, x6127ec53: 1056768, x66740c47: 1048576, x66743231: 2097152, x66748818: 1048576, x6674c990: 32768, x90f42524: 8323072, xdacabf7a: 4456448}
    kinds: {activations: 14991360, other: 8323072}
    modules: {Attention: 4227072, Block: 6307840, TinyGPT: 4456448}
    allocated: 57249768
    area: 515346348
    functions:
      examples/tiny_gpt.py::Attention.forward: {peak: 6586368, allocated: 26345472, kept: 1310720, lines: {x0c47: 2097152, x3231: 3145728, x8818: 524288, x8eb6: 786432}}
      examples/tiny_gpt.py::Block.forward: {peak: 10797056, allocated: 40009728, kept: 1589248, lines: {x4523: 5513216, xec53: 5283840}}
      examples/tiny_gpt.py::TinyGPT.forward: {peak: 14991360, allocated: 48922624, lines: {xbf7a: 14991360}}
      examples/tiny_gpt.py::next_token_loss: {peak: 8323072, allocated: 8327144, lines: {x2524: 8323072}}
    fixtures:
      model:
        peak: 3691520
        unreleased: 0
        held: 3691520
        held_sites:
          examples/test_tiny_gpt.py::model: 3691520
        reserved_peak: 4194304
        held_lines: {xa84222a8: 3691520}
        kinds: {weights: 3691520}
        allocated: 3691520
        area: 50267136
      tokens:
        peak: 4096
        unreleased: 0
        held: 4096
        held_sites:
          examples/test_tiny_gpt.py::tokens: 4096
        reserved_peak: 2097152
        held_lines: {x6c9890e5: 4096}
        allocated: 4096
        area: 4096
  test_steady_state:
    peak: 30697472
    unreleased: 0
    unreleased_count: 0
    peak_sites:
      examples/tiny_gpt.py::Attention.forward: 4227072
      examples/tiny_gpt.py::Block.forward: 6307840
      examples/tiny_gpt.py::TinyGPT.forward: 4456448
      examples/tiny_gpt.py::next_token_loss: 8323072
      examples/tiny_gpt.py::train_step: 7383040
    reserved_peak: 44040192
    peak_lines: {x2e8037a6: 7383040, x61274523: 5251072, x6127ec53: 1056768, x66740c47: 1048576, x66743231: 2097152, x66748818: 1048576, x6674c990: 32768, x90f42524: 8323072, xdacabf7a: 4456448}
    kinds: {activations: 14958592, optimizer: 7383040, temporaries: 8355840}
    modules: {Attention: 4227072, Block: 6307840, TinyGPT: 4456448}
    allocated: 386170780
    area: 10982881804
    functions:
      examples/tiny_gpt.py::Attention.forward: {peak: 6586368, allocated: 65863680, kept: 7929856, lines: {x0c47: 2097152, x3231: 3145728, x8818: 524288, x8eb6: 786432}}
      examples/tiny_gpt.py::Block.forward: {peak: 10797056, allocated: 100024320, kept: 7888896, lines: {x4523: 5513216, xec53: 5283840}}
      examples/tiny_gpt.py::TinyGPT.forward: {peak: 14991360, allocated: 122306560, lines: {xbf7a: 14991360}}
      examples/tiny_gpt.py::next_token_loss: {peak: 8323072, allocated: 41635720, kept: 4161540, lines: {x2524: 8323072}}
      examples/tiny_gpt.py::train_step: {peak: 30697472, allocated: 386170780, kept: 20762624, lines: {x37a6: 7383040, x4492: 23314432}}
    fixtures:
      model:
        peak: 3691520
        unreleased: 0
        held: 3691520
        held_sites:
          examples/test_tiny_gpt.py::model: 3691520
        reserved_peak: 4194304
        held_lines: {xa84222a8: 3691520}
        kinds: {weights: 3691520}
        allocated: 3691520
        area: 50267136
      tokens:
        peak: 4096
        unreleased: 0
        held: 4096
        held_sites:
          examples/test_tiny_gpt.py::tokens: 4096
        reserved_peak: 2097152
        held_lines: {x6c9890e5: 4096}
        allocated: 4096
        area: 4096
  test_train_step:
    peak: 23314432
    unreleased: 0
    unreleased_count: 0
    peak_sites:
      examples/tiny_gpt.py::Attention.forward: 4227072
      examples/tiny_gpt.py::Block.forward: 6307840
      examples/tiny_gpt.py::TinyGPT.forward: 4456448
      examples/tiny_gpt.py::next_token_loss: 8323072
    reserved_peak: 37748736
    peak_lines: {x61274523: 5251072, x6127ec53: 1056768, x66740c47: 1048576, x66743231: 2097152, x66748818: 1048576, x6674c990: 32768, x90f42524: 8323072, xdacabf7a: 4456448}
    kinds: {activations: 14958592, temporaries: 8355840}
    modules: {Attention: 4227072, Block: 6307840, TinyGPT: 4456448}
    allocated: 83140588
    area: 1781554076
    functions:
      examples/tiny_gpt.py::Attention.forward: {peak: 6586368, allocated: 13172736, kept: 1048576, lines: {x0c47: 2097152, x3231: 3145728, x8818: 524288, x8eb6: 786432}}
      examples/tiny_gpt.py::Block.forward: {peak: 10797056, allocated: 20004864, kept: 1060864, lines: {x4523: 5513216, xec53: 5283840}}
      examples/tiny_gpt.py::TinyGPT.forward: {peak: 14991360, allocated: 24461312, lines: {xbf7a: 14991360}}
      examples/tiny_gpt.py::next_token_loss: {peak: 8323072, allocated: 8327144, lines: {x2524: 8323072}}
      examples/tiny_gpt.py::train_step: {peak: 23314432, allocated: 83140588, kept: 17079296, lines: {x4492: 23314432}}
    fixtures:
      model:
        peak: 3691520
        unreleased: 0
        held: 3691520
        held_sites:
          examples/test_tiny_gpt.py::model: 3691520
        reserved_peak: 4194304
        held_lines: {xa84222a8: 3691520}
        kinds: {weights: 3691520}
        allocated: 3691520
        area: 50267136
      tokens:
        peak: 4096
        unreleased: 0
        held: 4096
        held_sites:
          examples/test_tiny_gpt.py::tokens: 4096
        reserved_peak: 2097152
        held_lines: {x6c9890e5: 4096}
        allocated: 4096
        area: 4096
