"""One side of a program, mxrec's or the twin's: its current model, and the actions on it."""

import dataclasses

import keras
import numpy as np
import tensorflow as tf

import mxrec

from . import batches, loops, models, optimizers, programs, ranks, ways


class Side:
    def __init__(self, program, twin, folder, probe):
        self.own_folder = folder / f"rank {ranks.RANK}"
        self.own_folder.mkdir(parents=True)
        self.program, self.twin, self.folder, self.probe = program, twin, folder, probe
        self.variant = models.Variant(twin, str(folder))
        self.untrainable = [table.untrainable for table in program.model.tables]
        self.shared = program.optimizer.shared
        self.model = self._build(self.variant, self.shared)
        drawn, rng = program.model, np.random.default_rng(program.seed)
        for layer, table in zip(self.embeddings, drawn.tables, strict=True):
            self._assign(layer, programs.KEYS[drawn.keys][: table.rows], rng, table.warm)

    @property
    def embeddings(self):
        return models.embeddings_of(self.model)

    def train(self, train, data):
        loops.run(self.model, train, data, self.twin)

    def toggle(self, table):
        self.untrainable[table] = not self.untrainable[table]
        self.embeddings[table].trainable = not self.untrainable[table]
        self.recompile()

    def recompile(self):
        """With a new optimizer, which the tables do not share."""
        self.shared = False
        self.model.compile(optimizers.make(self.program.optimizer, self.twin)[0], "mse")

    def save(self, way):
        # The twin's nearest equal of mxrec's checkpoints: all weights, and the optimizer's.
        way = "weights_h5" if self.twin and way == "checkpoint" else way
        return ways.save(way, self.model, self.folder if way == "checkpoint" else self.own_folder)

    def move(self, move):
        """Goes on with a copy. If the copy is refused, the side stays as it was."""
        variant = dataclasses.replace(self.variant, seed=self.variant.seed + 1)
        # The twin keeps its order, which is what loading by name comes to.
        if move.reorder and not self.twin:
            variant = self._reordered(variant, move.way)
        # Keras matches an optimizer's variables by place, so another order would mix them up.
        resumes = move.way in ("keras", "pickle", "deepcopy", "checkpoint") or (
            move.way in programs.FILE_WAYS and not move.reorder
        )
        if move.way in programs.WHOLE_MODEL_WAYS:
            model = ways.duplicate(move.way, self.model, self.own_folder)
            self._exclude_from_decay(model)
        else:
            larger = move.from_larger and not self.twin
            load = ways.save_larger(self.model, self.folder) if larger else self.save(move.way)
            model = self._target(move.way, variant, resumes)
            load(model)
        # A table that was set without its rows may say so as late as this.
        model(self.probe)
        self.model, self.variant = model, variant
        if not resumes:
            self.recompile()

    def _reordered(self, variant, way):
        # A concatenating collection's order is part of what the model computes.
        if self.program.model.collection != "concatenated":
            variant = dataclasses.replace(variant, reverse_features=not variant.reverse_features)
        if way == "checkpoint":
            variant = dataclasses.replace(variant, reverse_heads=not variant.reverse_heads)
        return variant

    def _target(self, way, variant, resumes):
        if way == "clone":
            model = keras.models.clone_model(self.model)
            self._exclude_from_decay(model)
            model(self.probe)
        else:
            model = self._build(variant, self.shared and resumes, compiles=resumes)
        # Loading must replace a table, and not only add to it.
        for layer in models.embeddings_of(model):
            self._assign(layer, batches.all_keys(self.program.model)[-2:], np.random.default_rng(0))
        # restore_checkpoint builds the optimizer itself.
        if resumes and self.model.optimizer.built and (self.twin or way != "checkpoint"):
            loops.build_optimizer(model)
        return model

    def _build(self, variant, shared, compiles=True):
        optimizer, inner = optimizers.make(self.program.optimizer, self.twin)
        model = models.build(self.program.model, variant, inner if shared else None)
        for layer, untrainable in zip(models.embeddings_of(model), self.untrainable, strict=True):
            layer.trainable = not untrainable
        self._exclude_from_decay(model)
        if not model.built:
            model(self.probe)
        if compiles:
            model.compile(optimizer, "mse")
        return model

    def _exclude_from_decay(self, model):
        """Keras keeps exclusions in no config, so each new model needs them again."""
        if self.twin:
            return
        excluded = {}
        for layer, table in zip(
            models.embeddings_of(model), self.program.model.tables, strict=True
        ):
            if table.no_decay:
                excluded.setdefault(layer.table.optimizer, []).extend(layer.weights)
        for optimizer, variables in excluded.items():
            optimizer.exclude_from_weight_decay(variables)

    def _assign(self, layer, keys, rng, warm=False):
        values = rng.uniform(-1, 1, (len(keys), layer.dim)).astype(np.float32)
        if self.twin:
            layer.assign(keys, values)
        elif warm:
            trained = keras.layers.Embedding(*values.shape, weights=[values])
            arguments = {
                "optimizer": layer.table.optimizer,
                "keep_strings": layer.get_config()["keep_strings"],
            }
            layer.set_weights(
                mxrec.SparseEmbedding.from_embedding(trained, keys, **arguments).get_weights()
            )
        elif keys:
            layer.table.assign(tf.constant(keys, batches.key_dtype(self.program.model)), values)

    def state(self, model):
        """All that is compared of one of this side's models, by name."""
        drawn, state = self.program.model, {}
        keys = tf.constant(batches.all_keys(drawn), batches.key_dtype(drawn))
        for layer, table in zip(models.embeddings_of(model), drawn.tables, strict=True):
            if self.twin:
                known = strings = layer.has_row.numpy().ravel()
                size, rows = known.sum(), layer.served_rows()
            else:
                known = strings = layer.table.contains(keys).numpy().astype(int)
                size, rows = sum(ranks.of_all(int(layer.table.size()))), layer.table.lookup(keys)
                # The twin has no row 0, which a masked lookup gives only zero gradients.
                if table.mask_zero and table.combiner is None:
                    size -= int(layer.table.contains(0))
                if table.keep_strings:
                    own = np.isin(keys, layer.table.export(strings=True)[0])
                    strings = np.sum(ranks.of_all(own.tolist()), 0)
            parts = {"size": size, "rows": rows, "known keys": known, "strings": strings}
            state |= {f"the {part} of {table.name}": value for part, value in parts.items()}
        for name, head in sorted(models.heads_of(model).items()):
            state |= {f"{name}'s kernel": head.kernel.numpy(), f"{name}'s bias": head.bias.numpy()}
        return state | {"the predictions": self.predict(model)}

    def predict(self, model):
        return model(self.probe, training=False) if self.twin else model(self.probe)
