"""The Keras and Paddle runs behind the recordings. Each function runs in its own process."""


def keras_head(batch_size):
    """Case 1's Conv3D head at its real width, on a small volume so that a CPU can train it."""
    import keras
    import numpy as np
    import tensorflow as tf

    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((8, 8, 8, 512)),
            keras.layers.Conv3D(256, 3, padding="same"),
            keras.layers.Conv3D(4096, 1, activation="relu"),
            keras.layers.Conv3D(4096, 1, activation="relu"),
            keras.layers.Conv3D(8, 1, activation="sigmoid"),
        ]
    )
    model.compile(keras.optimizers.SGD(0.01, momentum=0.9), "mse")
    data = tf.constant(np.random.default_rng(0).random((batch_size, 8, 8, 8, 512), "float32"))
    label = tf.zeros((batch_size, 8, 8, 8, 8))
    return [float(model.train_on_batch(data, label)) for _ in range(3)]


def paddle_training(name):
    """Case 2: eight steps of a static graph on one batch of 32 images of 32 by 32."""
    import numpy as np
    import paddle

    paddle.enable_static()
    paddle.seed(0)
    main, startup = paddle.static.Program(), paddle.static.Program()
    with paddle.static.program_guard(main, startup):
        images = paddle.static.data("images", [32, 3, 32, 32])
        labels = paddle.static.data("labels", [32, 1], "int64")
        if name == "vgg":
            body = paddle.vision.models.vgg16(batch_norm=True, num_classes=0, with_pool=False)
            scores = paddle.nn.Linear(512, 10)(paddle.flatten(body(images), 1))
        else:
            scores = paddle.vision.models.resnet18(num_classes=10)(images)
        loss = paddle.nn.functional.cross_entropy(scores, labels)
        paddle.optimizer.SGD(0.001).minimize(loss)
    executor = paddle.static.Executor(paddle.CPUPlace())
    executor.run(startup)
    chance = np.random.default_rng(0)
    feed = {
        "images": chance.random((32, 3, 32, 32), "float32"),
        "labels": chance.integers(0, 10, (32, 1)),
    }
    return [float(executor.run(main, feed, [loss])[0]) for _ in range(8)]
