from detectron2.config import LazyCall as L
from detectron2.solver import WarmupParamScheduler
from fvcore.common.param_scheduler import LinearParamScheduler, MultiStepParamScheduler


def _build_step_schedule(milestones, epochs):
    """Divide the learning rate by 10 at ``milestones``, epochs that scale with the run's length."""
    return L(WarmupParamScheduler)(
        scheduler=L(MultiStepParamScheduler)(
            values=[1.0, 0.1, 0.01], milestones=[*milestones, epochs]
        ),
        warmup_length="${warmup:500}",
        warmup_factor=0.001,
    )


schedule_1x = _build_step_schedule(milestones=(8, 11), epochs=12)
schedule_3x = _build_step_schedule(milestones=(27, 33), epochs=36)

linear_decay = L(WarmupParamScheduler)(
    scheduler=L(LinearParamScheduler)(start_value=1.0, end_value=0.0),
    warmup_length="${warmup:1500}",
    warmup_factor=1e-6,
)
