"""Sets the virtual GPU's estimate beside GluonCV's published V100 figures.

They come from docs/_static/classification_throughputs.html in dmlc/gluon-cv: inference at batch
64. GluonCV states no method, so this one is inferred: the growth in device memory from before the
input is made, with static_alloc and static_shape, and the weights left out.
"""

import statistics

import diag

# MiB. These guided the estimate.
GUIDING = {
    "mobilenet1.0": 446,
    "mobilenet0.25": 142,
    "alexnet": 210,
    "resnet18_v1": 610,
    "vgg11": 1946,
    "vgg16": 2558,
}
# These were looked up after the estimate was fixed, in another revision of the same page.
HELD_OUT = {
    "resnet50_v1": 744,
    "resnet34_v2": 604,
    "resnet101_v2": 754,
    "densenet121": 548,
    "densenet169": 546,
    "squeezenet1.0": 764,
    "squeezenet1.1": 438,
    "inceptionv3": 1056,
    "mobilenetv2_1.0": 766,
    "mobilenetv2_0.5": 402,
    "vgg16_bn": 2554,
}


def growth(model: str) -> int:
    import mxnet as mx

    net = mx.gluon.model_zoo.vision.get_model(model)
    net.initialize("zeros")
    size = 299 if model == "inceptionv3" else 224
    net.infer_shape(mx.nd.empty((1, 3, size, size)))
    for parameter in net.collect_params().values():
        parameter._finish_deferred_init()
    net.collect_params().reset_ctx(mx.gpu())
    net.hybridize(static_alloc=True, static_shape=True)
    mx.nd.waitall()
    before = mx.context.gpu_memory_info()[0]
    net(mx.nd.zeros((64, 3, size, size), mx.gpu()))
    mx.nd.waitall()
    return int(before - mx.context.gpu_memory_info()[0])


def measure(model: str) -> list[int]:
    """Bytes with no workspace, with the estimate, and at MXNet's limit."""
    profile = diag.trial(growth, model, env={"MXNET_CUDNN_AUTOTUNE_DEFAULT": 0}, virtual_gpu="V100")
    device = profile.devices.loc["gpu(0)"]
    peaks = device.peak_low_bytes, device.peak_bytes, device.peak_high_bytes
    return [int(profile.value + peak - device.peak_bytes) for peak in peaks]


def main() -> None:
    for title, figures in (("Guided the estimate", GUIDING), ("Held out", HELD_OUT)):
        print(
            f"\n{title}\n\n| Model | Published | Estimate | Error | Range |\n" + "| --- " * 5 + "|"
        )
        errors = []
        for model, published in figures.items():
            low, estimate, high = (round(size / 2**20) for size in measure(model))
            errors.append(estimate / published - 1)
            missed = "" if low - 2 <= published <= high + 2 else ", missed"
            print(
                f"| {model} | {published} | {estimate} | {errors[-1]:+.0%} | {low}-{high}{missed} |"
            )
        print(f"\nMedian error: {statistics.median(map(abs, errors)):.1%}")


if __name__ == "__main__":
    main()
