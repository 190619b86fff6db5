"""The tests that need something which only some releases of torch have."""

import operator

# By its path under `torch`, each with a part of the id of every test that needs it.
NEEDED_BY = {
    "_C._autograd.SavedTensor.data": (
        "test_a_checkpoint_is_not_run_again_and_is_listed",
        "test_an_accelerators_bias_is_read_by_its_saved_name",
    ),
    "accelerator.device_index": ("test_on_the_simulated_accelerator",),
    "backends.mkldnn.matmul": ("test_tf32.py",),
    "jit.script": (
        "jit_script_and_trace",
        "test_a_loss_can_still_be_scripted_traced_and_pickled",
        "test_a_traced_model_is_read_from_its_inputs",
        "test_the_buffers_of_a_scripted_model",
    ),
    "nn.utils.clip_grads_with_norm_": ("test_the_norm_before_and_the_norm_given[in two halves",),
    "optim.Adafactor": ("still_charted[not element-wise]",),
    "optim.Muon": ("still_charted[Muon",),
    "utils.checkpoint.create_selective_checkpoint_contexts": ("and_no_gradient[options1]",),
}


def lack(test_id):
    """Why this torch cannot run the test, or None."""
    for path, tests in NEEDED_BY.items():
        if any(test in test_id for test in tests):
            import torch.utils.checkpoint  # only now, since many tests need no torch

            try:
                operator.attrgetter(path)(torch)
            except AttributeError:
                return f"torch {torch.__version__} has no {path}"
    return None
