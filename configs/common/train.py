# `${steps:N}` and the other interpolations are explained in undersea/config/resolvers.py.
import undersea.checkpoint.detectron2_adapters
import undersea.config.resolvers

train = dict(
    output_dir="./output",
    init_checkpoint="",  # a file with some or all of the weights, or a backbone's hub name
    epochs=12,
    max_iter="${steps:${.epochs}}",
    eval_period="${steps:1}",
    checkpoint_period=500,
    log_period=20,
    device="${best_device:}",
    precision="auto",
    cuda_graphs=True,  # replay repeated work as CUDA graphs, if the GPU has enough free memory
    max_gradient_norm=None,
    average_decay=None,  # such as 0.999, to evaluate and save a moving average of the weights
    seed=-1,  # a negative value generates a seed, which the run's config.yaml records
    accumulation_steps=1,  # micro-batches per step in each process
    hooks=[],  # lazy calls of additional hooks
    writers=[],  # lazy calls of additional metric writers
    sync_batch_norm=False,  # applies only with several GPUs
    ddp=dict(broadcast_buffers=False, find_unused_parameters=False, fp16_compression=False),
    # Detectron2's lazyconfig_train_net.py reads these two keys.
    amp=dict(enabled=None),
    checkpointer=dict(period="${period:${..checkpoint_period}}", max_to_keep=1),
)


def set_steps(train, steps):
    """Set ``max_iter``, and remove ``epochs``, since overriding that would have no effect."""
    del train.epochs
    train.max_iter = steps
