"""The tests that need something which only some releases of torch or Python have."""

import operator
import sys

# By its path under `torch`, each with a part of the id of every test that needs it.
NEEDED_BY = {
    "_C._autograd.SavedTensor.data": (
        "test_a_checkpoint_is_not_run_again_and_is_listed",
        "test_a_checkpoint_changes_no_number_and_no_gradient",
        "test_an_accelerators_bias_is_read_by_its_saved_name",
        "likeliest_cause[in a checkpoint]",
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
    "optim.Adafactor": ("still_charted[not element-wise]", "optimizers_sgd_family"),
    "optim.Muon": ("still_charted[Muon", "muon_with_adamw"),
}
# What no name shows, by the first release that has it.
NEEDED_SINCE = {
    ("2.5", "float16 losses on the CPU"): ("its_overflows_are_no_fault[262144.0-options8",),
    ("2.5", "`acc_events` in the profiler"): ("profiler_on_a_schedule",),
    ("2.5", "bias in cuDNN's attention"): ("blamed_on_the_attention[cudnn",),
    ("2.6", "public `fully_shard`"): ("fsdp2", "test_sharded_norms_are_the_whole_tensors"),
    ("2.6", "tensors as betas"): ("test_correct_optimizers_stay_within_tolerance[AdamW-",),
    ("2.6", "`torch.load` that Trainer will resume with"): (
        "test_trainers_values_come_once_at_their_steps",
        "test_lightnings_values_are_those_that_it_reduced",
        "test_trainers_give_their_total_and_their_own_step",
    ),
    ("2.7", "decoupled decay in Adam"): (
        "optimizers_adam_family",
        "test_correct_optimizers_stay_within_tolerance[Adam-",
        "test_complex_and_double_weights[Adam-",
    ),
}


def lack(test_id):
    """Why these releases cannot run the test, or None. Only a listed test makes it import torch."""
    if sys.version_info < (3, 11) and "near_the_recursion_limit" in test_id:
        return (
            "Python 3.10 counts calls of C functions too, which leaves the probe too little stack"
        )
    for (release, feature), tests in NEEDED_SINCE.items():
        if any(test in test_id for test in tests):
            import torch

            if torch.__version__ < release:
                return f"torch {torch.__version__} has no {feature}"
    for path, tests in NEEDED_BY.items():
        if any(test in test_id for test in tests):
            import torch

            try:
                operator.attrgetter(path)(torch)
            except AttributeError:
                return f"torch {torch.__version__} has no {path}"
    return None
