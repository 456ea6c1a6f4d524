"""The training loops. The twin runs each eagerly, which is its plain meaning and costs no trace."""

import dataclasses

import keras
import tensorflow as tf

import mxrec

from . import batches, dense, programs, ranks, rules


def run(model, train, data, twin):
    if twin:
        train = dataclasses.replace(train, graph=False, steps_per_execution=1)
    data, size = (
        (data, batches.SAMPLES) if twin else (ranks.share(data), batches.SAMPLES // ranks.RANKS)
    )
    if train.loop in programs.KERAS_LOOPS:
        _keras_loop(model, train, data, size)
    else:
        _tape_loop(model, train, data, size, twin)


def build_optimizer(model):
    if not model.optimizer.built:
        model.optimizer.build(model.trainable_variables)


def _keras_loop(model, train, data, size):
    model.compile(
        model.optimizer,
        "mse",
        run_eagerly=not train.graph,
        steps_per_execution=train.steps_per_execution,
        jit_compile=False,
    )
    if train.loop == "fit":
        dataset = tf.data.Dataset.from_tensor_slices(data).batch(size)
        halving = keras.callbacks.LearningRateScheduler(lambda _, rate: rate / 2)
        model.fit(dataset, shuffle=False, verbose=0, callbacks=[halving] * train.halves_rate)
    else:
        for batch in batches.split(data, size):
            model.train_on_batch(*batch)


def _tape_loop(model, train, data, size, twin):
    optimizer, variables = model.optimizer, model.trainable_variables
    call_arguments = {"training": True} if train.training else {}
    if train.loop not in ("apply", "apply_gradients"):
        build_optimizer(model)
    traced_apply = optimizer.apply if twin else tf.function(optimizer.apply)

    def step(ids, labels):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(ids, **call_arguments) - labels) ** 2)
            scaled = optimizer.scale_loss(loss)
        gradients = tape.gradient(scaled, variables)
        if train.clips_by_hand:
            limit = optimizer.scale_loss(tf.constant(2 * rules.CLIP_LIMIT))
            gradients = tf.clip_by_global_norm(gradients, limit)[0]
        pairs = zip(gradients, variables, strict=True)
        if train.loop == "apply":
            optimizer.apply(gradients, variables)
        elif train.loop == "apply_gradients":
            optimizer.apply_gradients(pairs)
        elif train.loop == "traced_apply":
            traced_apply(gradients)
        else:
            scale = optimizer.scale_loss(tf.constant(1.0))
            step_tables = dense.apply_matrix_gradients if twin else mxrec.apply_table_gradients
            dense_pairs = step_tables(pairs, loss_scale=scale, learning_rate=0.125)
            if train.loop == "explicit":
                optimizer.apply_gradients(dense_pairs)
            else:
                for gradient, variable in dense_pairs:
                    variable.assign_sub(0.1 * gradient / scale)

    run_step = tf.function(step) if train.graph else step
    for batch in batches.split(data, size):
        run_step(*batch)
