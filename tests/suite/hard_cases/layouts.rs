//! Every operand of every operation, in every layout that Burn's views make, against Burn's CPU backend.

use std::collections::HashMap;

use burn::backend::DispatchTensor;
use burn::backend::tensor::FloatTensor;
use burn::prelude::*;
use burn::tensor::ops::{AttentionModuleOptions, ConvOptions, ConvTransposeOptions};
use burn::tensor::{DType, IndexingUpdateOp, Slice, module};
use burn_autodiff::Autodiff;
use burn_autodiff::checkpoint::{base::Checkpointer, strategy::NoCheckpointing};
use burn_autodiff::grads::Gradients;
use burn_autodiff::ops::{Backward, Ops};
use burn_cubecl::Cube;
use burn_std::Metadata;
use burn_tile::ops::{self, Activation, LossOptions};
use burn_tile_examples::custom_kernel::WeightedGram;
use cubecl_environment::persistence::{Namespace, Store, StoreOptions};

use crate::process::{Cache, FORCED, as_child, installed, isolated};
use crate::reference::Host;
use crate::support::reinterpret;
use crate::support::{STAGED, plan};
use crate::tuning::our_namespace;
use crate::twin::assert_close;

#[derive(Clone, Copy, Debug)]
enum Layout {
    Transposed,
    Sliced,
    /// Each row is followed by NaN.
    Pitched,
    /// Along this dimension, modulo the rank.
    Expanded(isize),
    /// The last two dimensions are windows, with `spare` elements after the last, which misalign the next batch.
    Windows {
        step: usize,
        spare: usize,
    },
}

const LAYOUTS: [Layout; 7] = [
    Layout::Transposed,
    Layout::Windows { step: 4, spare: 2 },
    Layout::Sliced,
    Layout::Expanded(0),
    Layout::Pitched,
    Layout::Windows { step: 2, spare: 1 },
    Layout::Expanded(-1),
];

impl Layout {
    /// `stored` gives a dense tensor of any shape.
    fn view<const D: usize>(self, shape: [usize; D], stored: &dyn Fn([usize; D]) -> Tensor<D>) -> Tensor<D> {
        let with = |dim: usize, extent| std::array::from_fn(|each| if each == dim { extent } else { shape[each] });
        match self {
            _ if shape.contains(&0) => stored(shape),
            Self::Transposed => {
                let reversed: [usize; D] = std::array::from_fn(|dim| D - 1 - dim);
                stored(reversed.map(|dim| shape[dim])).permute(reversed)
            }
            Self::Sliced => stored(shape.map(|it| it + 3)).slice(shape.map(|it| Slice::from(1..it + 1))),
            Self::Expanded(dim) => stored(with(dim.rem_euclid(D as isize) as usize, 1)).expand(shape),
            Self::Pitched => pitched(stored(shape)),
            Self::Windows { step, .. } if D == 1 => {
                stored(with(0, shape[0] * step)).unfold::<2, _>(0, 1, step).squeeze_dim(1)
            }
            Self::Windows { step, spare } => {
                let (batches, size) = (&shape[..D - 2], shape[D - 1]);
                let length = (shape[D - 2] - 1) * step + size + spare;
                let mut signal = with(D - 1, length);
                signal[D - 2] = 1;
                let (signal, lower) = (stored(signal), Shape::from([batches, &[length]].concat()));
                match D {
                    2 => signal.reshape::<1, _>(lower).unfold(0, size, step),
                    3 => signal.reshape::<2, _>(lower).unfold(1, size, step),
                    _ => signal.reshape::<3, _>(lower).unfold(2, size, step),
                }
            }
        }
    }
}

/// Burn's API makes no such tensor on this device. Its CUDA backend allocates them.
fn pitched<const D: usize>(dense: Tensor<D>) -> Tensor<D> {
    let (shape, device) = (dense.dims(), dense.device());
    if device == Device::flex() {
        return dense;
    }
    let (values, columns, pitch) = (Host::read(dense).values, shape[D - 1], shape[D - 1].next_power_of_two() * 2);
    let cell = |at: usize| if at % pitch < columns { values[at / pitch * columns + at % pitch] } else { f64::NAN };
    let stride = |dim| if dim == D - 1 { 1 } else { pitch * shape[dim + 1..D - 1].iter().product::<usize>() };
    let strides: [usize; D] = std::array::from_fn(stride);
    let stored = Host::from_fn([values.len() / columns * pitch], cell).upload();
    reinterpret(stored, |it| *it.meta = Metadata::new(shape, strides))
}

type ReadGradient = Box<dyn Fn(&burn::tensor::Gradients) -> Host<1>>;

/// Makes one call's operands, each in the next layout, and gathers its results and gradients.
struct Call {
    device: Device,
    made: usize,
    gradients: Vec<ReadGradient>,
}

impl Call {
    fn laid_out<const D: usize>(&mut self, shape: [usize; D], value: impl Fn(f64) -> f64) -> Tensor<D> {
        self.made += 1;
        let dtype = if self.device == Device::flex() { DType::F64 } else { DType::F32 };
        let noise = |shape| Host::noise(shape, DType::F16, self.made as u64).map(|_, it| value(it));
        let view = LAYOUTS[self.made % LAYOUTS.len()].view(shape, &|shape| noise(shape).upload_as(dtype, &self.device));
        assert_eq!(view.dims(), shape);
        view
    }

    fn frozen<const D: usize>(&mut self, shape: [usize; D]) -> Tensor<D> {
        self.laid_out(shape, |it| it)
    }

    fn leaf<const D: usize>(&mut self, shape: [usize; D]) -> Tensor<D> {
        let leaf = self.frozen(shape).autodiff().require_grad();
        let kept = leaf.clone();
        self.gradients.push(Box::new(move |all| match kept.grad(all) {
            Some(gradient) => Host::read(gradient).flat(),
            None => Host::from_fn(shape, |_| 0.0).flat(),
        }));
        leaf
    }

    /// A vector has three layouts: dense, strided and broadcast.
    fn targets(&mut self, tokens: usize, classes: usize) -> Tensor<1, Int> {
        self.made += 1;
        let stored = |count: usize| {
            let targets = (0..count).map(|token| ((5 * token + 1) % classes.max(1)) as i32).collect();
            Tensor::<1, Int>::from_data(TensorData::new(targets, [count]), &self.device)
        };
        match self.made % 3 {
            1 if tokens > 0 => stored(2 * tokens).unfold::<2, _>(0, 1, 2).squeeze_dim(1),
            2 if tokens > 0 => stored(1).expand([tokens]),
            _ => stored(tokens + 1).slice(s![1..]),
        }
    }

    /// The result, then each leaf's gradient under an upstream gradient that has a layout of its own.
    fn finish<const D: usize>(&mut self, result: Tensor<D>) -> Vec<Host<1>> {
        let mut read = vec![Host::read(result.clone()).flat()];
        if !self.gradients.is_empty() {
            let upstream = self.frozen(result.dims());
            let all = match self.device == Device::flex() {
                true => (result * upstream.autodiff()).backward(),
                false => with_upstream(result, upstream.into_dispatch()).backward(),
            };
            read.extend(self.gradients.drain(..).map(|gradient| gradient(&all)));
        }
        read
    }
}

/// Any operation on the result would hand down a dense gradient.
fn with_upstream<const D: usize>(result: Tensor<D>, upstream: DispatchTensor) -> Tensor<D> {
    #[derive(Debug)]
    struct HandDown(FloatTensor<Cube>);

    impl Backward<Cube, 1> for HandDown {
        type State = ();

        fn backward(self, ops: Ops<(), 1>, gradients: &mut Gradients, _: &mut Checkpointer) {
            gradients.register::<Cube>(ops.parents[0].as_ref().unwrap().id, self.0);
        }
    }

    let upstream = Tensor::<D>::from_dispatch(upstream).try_into_primitive::<Cube>().unwrap();
    let result = result.try_into_primitive::<Autodiff<Cube>>().unwrap();
    let step = HandDown(upstream).prepare::<NoCheckpointing>([result.node()]).compute_bound();
    Tensor::from_primitive::<Autodiff<Cube>>(step.stateless(result.primitive().clone()))
}

/// Extents that let lines of four be read.
const SIZES: [(char, usize); 4] = [('b', 2), ('m', 3), ('k', 4), ('n', 8)];

struct Door {
    name: &'static str,
    /// The extents that may be 0.
    may_be_empty: &'static str,
    call: fn(&mut Call, [usize; 4]) -> Vec<Host<1>>,
}

macro_rules! doors {
    ($call:ident, $sizes:pat => $($name:literal, $may_be_empty:literal: $result:expr;)+) => {
        &[$(Door {
            name: $name,
            may_be_empty: $may_be_empty,
            #[allow(unused_variables, reason = "few operations have four extents")]
            call: |$call, $sizes| {
                let result = $result;
                $call.finish(result)
            },
        }),+]
    };
}

fn grouped() -> ConvOptions<2> {
    ConvOptions::new([1, 1], [1, 0], [1, 1], 2)
}

fn strided() -> ConvOptions<1> {
    ConvOptions::new([2], [1], [1], 1)
}

/// With no `install`, Burn's own addition misreads some windows.
fn plus(lhs: Tensor<3>, rhs: Tensor<3>) -> Tensor<3> {
    let gamma = Tensor::ones([lhs.dims()[2]], (&lhs.device(), lhs.dtype()));
    ops::add_rms_norm(lhs, rhs, gamma, 1e-2).unwrap().1
}

fn smoothed() -> LossOptions {
    LossOptions::default().with_smoothing(0.1).with_ignored(3)
}

const CUSTOM_OPS: &[Door] = doors! { it, [b, m, k, n] =>
    "matmul", "bmkn": ops::matmul(it.leaf([b, m, k]), it.leaf([b, k, n]));
    "matmul_accumulate", "bmkn":
        ops::matmul_accumulate(it.frozen([b, m, n]).autodiff(), it.leaf([b, m, k]), it.leaf([1, k, n])).unwrap();
    "matmul_accumulate in place", "bmkn":
        ops::matmul_accumulate(it.frozen([b, m, n]), it.frozen([b, m, k]), it.frozen([b, k, n])).unwrap();
    "linear", "bmkn": ops::linear(it.leaf([b, m, k]), it.leaf([k, n]), Some(it.leaf([n])));
    "linear_with", "bmkn":
        ops::linear_with(it.leaf([b, m, k]), it.leaf([k, n]), Some(it.leaf([n])), Activation::Silu).unwrap();
    "packed_linear", "bmkn": {
        let packed = ops::pack(it.frozen([k, n]));
        ops::packed_linear(it.leaf([b, m, k]), &packed, Some(it.leaf([n])), Activation::Relu).unwrap()
    };
    "unpack", "kn": ops::pack_with(it.frozen([k, n]), [3, 4]).unwrap().unpack();
    "softmax", "bmn": ops::softmax(it.leaf([b, m, n]), 2);
    "log_softmax", "bmn": ops::log_softmax(it.leaf([b, m, n]), 1);
    "layer_norm", "bmn": ops::layer_norm(it.leaf([b, m, n]), it.leaf([n]), Some(it.leaf([n])), 1e-2);
    "add_rms_norm", "bmn": ops::add_rms_norm(it.leaf([b, m, n]), it.leaf([b, m, n]), it.leaf([n]), 1e-2).unwrap().0;
    "add_layer_norm's sum", "bmn":
        ops::add_layer_norm(it.leaf([b, m, n]), it.leaf([b, m, n]), it.leaf([n]), None, 1e-2).unwrap().1;
    "cross_entropy", "m": ops::cross_entropy_with(it.leaf([m, n]), it.targets(m, n), &smoothed()).unwrap();
    "linear_cross_entropy", "mk": {
        let (hidden, weight, bias) = (it.leaf([m, k]), it.leaf([k, n]), it.leaf([n]));
        ops::linear_cross_entropy_with(hidden, weight, Some(bias), it.targets(m, n), &smoothed()).unwrap()
    };
    "sharded_linear_cross_entropy", "mk": {
        let (hidden, shards) = (it.leaf([m, k]), [it.leaf([k, n]), it.leaf([k, 4])]);
        ops::sharded_linear_cross_entropy(hidden, &shards, it.targets(m, n + 4), &smoothed()).unwrap()
    };
    "attention", "bmk": {
        let (query, key, value) = (it.leaf([b, 2, m, 4]), it.leaf([b, 1, k, 4]), it.leaf([b, 1, k, n]));
        let (mask, causal) = (it.frozen([1, 2, k, m]).greater_scalar(0.5).transpose(), AttentionModuleOptions { is_causal: true, ..Default::default() });
        ops::attention(query, key, value, Some(mask), Some(it.leaf([b, 1, m, k])), causal)
    };
    "rotary", "bm": ops::rotary(it.leaf([b, m, 8]), it.frozen([1, m, 4]), it.frozen([b, 1, 4]), ops::Pairing::Neighbours).unwrap();
    "gated_linear", "k": {
        let [gate, up] = [(); 2].map(|()| (it.leaf([k, n]), Some(it.leaf([n]))));
        ops::gated_linear(it.leaf([b, k]), gate, up, Activation::Relu).unwrap()
    };
    "grouped_matmul", "mkn": ops::grouped_matmul(it.leaf([m, k]), it.leaf([b, k, n]), it.targets(b, 3));
    "gated_experts", "m": {
        let (x, choices, shares) = (it.leaf([m, k]), it.targets(m, b).unsqueeze_dim(1), it.leaf([m, 1]));
        ops::gated_experts(x, choices, shares, [it.leaf([b, k, n]), it.leaf([b, k, n]), it.leaf([b, n, k])], Activation::Silu).unwrap()
    };
    "varlen_attention", "": {
        let x = it.leaf([m, b, k]);
        ops::varlen_attention(x.clone(), x.clone(), x, &[0, 1, m], Default::default()).unwrap()
    };
    "masked_mean", "bmn": ops::masked_mean(it.leaf([b, m, n]), it.frozen([b, m]).greater_scalar(0.3)).unwrap();
    // Some layouts would leave these gradients nothing but rounding.
    "batch_norm", "": {
        let (x, gamma) = (it.leaf([b, k, n]), it.leaf([k]));
        plus(ops::batch_norm(x.clone(), gamma.clone(), gamma, 1e-2).unwrap().output, x)
    };
    "group_norm", "b": {
        let (x, gamma) = (it.leaf([b, k, n]), it.leaf([k]));
        plus(ops::group_norm(x.clone(), 2, Some((gamma.clone(), gamma)), 1e-2).unwrap(), x)
    };
    "conv1d", "b": ops::conv1d(it.leaf([b, m, n]), it.leaf([k, m, 2]), Some(it.leaf([k])), strided()).unwrap();
    "conv2d", "b": ops::conv2d(it.leaf([b, 4, m, n]), it.leaf([k, 2, 2, 2]), Some(it.leaf([k])), grouped()).unwrap();
    "custom", "mkn": ops::custom::<WeightedGram>(&[it.leaf([m, k]), it.leaf([k, 1]), it.leaf([k, n])]).unwrap();
};

const DROP_IN: &[Door] = doors! { it, [b, m, k, n] =>
    "matmul", "mkn": it.leaf([b, m, k]).matmul(it.leaf([1, k, n]));
    // Its gradient is the upstream one itself, which Burn reads back.
    "a target", "": ops::matmul_accumulate(it.leaf([b, m, n]), it.leaf([b, m, k]), it.leaf([1, k, n])).unwrap();
    "an epilogue", "bmkn": it.frozen([b, m, k]).matmul(it.frozen([b, k, n])) * it.frozen([b, m, n]);
    "linear", "k": module::linear(it.leaf([b, m, k]), it.leaf([k, n]), Some(it.leaf([n])));
    "sum_dim", "bmn": it.leaf([b, m, n]).sum_dim(1);
    "a prologue", "bmn": (it.frozen([b, m, n]) * it.frozen([b, m, n])).sum_dim(2);
    "mean", "": it.leaf([b, m, n]).mean();
    "max_dim", "bm": it.frozen([b, m, n]).max_dim(2);
    "argmin", "": it.frozen([b, m, n]).argmin(1).float();
    "layer_norm", "bm": module::layer_norm(it.frozen([b, m, n]), it.frozen([n]), Some(it.frozen([n])), 1e-2);
    "attention", "": {
        let (query, key, value) = (it.frozen([b, 2, m, 4]), it.frozen([b, 2, k, 4]), it.frozen([b, 2, k, n]));
        module::attention(query, key, value, None, None, AttentionModuleOptions::default())
    };
    "softmax", "bm": burn::tensor::activation::softmax(it.leaf([b, m, n]) / 8.0, 2);
    "a gated pair", "k": {
        let x = it.frozen([b, k]);
        x.clone().matmul(it.frozen([k, n])).abs() * x.matmul(it.frozen([k, n]))
    };
    "gelu", "bmn": burn::tensor::activation::gelu(it.leaf([b, m, n]));
    "select_assign", "": it.frozen([b, m, n]).select_assign(1, it.targets(k, m), it.frozen([b, k, n]), IndexingUpdateOp::Add);
    "conv_transpose1d", "": {
        let options = ConvTransposeOptions::new([2], [1], [1], [1], 1);
        module::conv_transpose1d(it.leaf([b, m, n]), it.leaf([m, k, 3]), Some(it.leaf([k])), options)
    };
    "conv1d", "b": module::conv1d(it.leaf([b, m, n]), it.leaf([k, m, 2]), Some(it.leaf([k])), strided());
    "conv2d", "b": module::conv2d(it.leaf([b, 4, m, n]), it.leaf([k, 2, 2, 2]), Some(it.leaf([k])), grouped());
};

const BURNS_KERNELS: &[Door] = doors! { it, [b, m, k, n] =>
    "a read", "": it.frozen([b, m, n]);
    "a read after a chain", "": (it.frozen([b, 18]) + 1.0).unfold::<3, _>(1, n, 4);
    "a chain", "": it.frozen([b, m, n]) * it.frozen([b, m, n]) + 1.0;
    "one operation", "": it.frozen([b, m, n]).sin();
    "reshape", "": it.frozen([b, m, n]).reshape([b * m, n]);
    "cast", "": it.frozen([b, m, n]).cast(DType::F16);
    "cat", "": Tensor::cat(vec![it.frozen([b, m, n]), it.frozen([b, k, n])], 1);
    "slice", "": it.frozen([b, m, n]).slice(s![.., 1.., ..4]);
    "flip", "": it.frozen([b, m, n]).flip([1]);
    "cumsum", "": it.frozen([b, m, n]).cumsum(2);
    "slice_assign", "": it.frozen([b, m, n]).slice_assign(s![.., 1.., ..k], it.frozen([b, m - 1, k]));
};

impl Door {
    fn assert_right(&self, first_layout: usize, sizes: [usize; 4]) {
        let case = format!("{} of {sizes:?}, from {:?}", self.name, LAYOUTS[(first_layout + 1) % LAYOUTS.len()]);
        println!("{case}");
        let [expected, actual] = [Device::flex(), Device::default()]
            .map(|device| (self.call)(&mut Call { device, made: first_layout, gradients: Vec::new() }, sizes));
        assert_close(&case, &actual, &expected, DType::F32);
    }

    /// The layouts move on by one operand each time, so each operand meets them all.
    fn assert_right_in_every_layout(&self) {
        let full = SIZES.map(|(_, size)| size);
        (0..LAYOUTS.len()).for_each(|first| self.assert_right(first, full));
        for (first, empty) in self.may_be_empty.chars().enumerate() {
            self.assert_right(first, SIZES.map(|(name, size)| if name == empty { 0 } else { size }));
        }
    }
}

fn assert_right_on_tiles(doors: &[Door]) {
    for door in doors {
        let before = burn_tile::report().tile_launches();
        door.assert_right_in_every_layout();
        let has_no_reduction = ["unpack", "gelu"].contains(&door.name);
        assert!(has_no_reduction || burn_tile::report().tile_launches() >= before + 7, "{}", door.name);
    }
}

#[test]
fn under_force() {
    installed(FORCED, || {
        assert_right_on_tiles(CUSTOM_OPS);
        assert_right_on_tiles(DROP_IN);
    });
}

/// The second run finds in the store that Burn's convolutions were the faster.
#[test]
fn under_auto() {
    as_child(|role| {
        burn_tile::install().unwrap();
        if role == "first" {
            assert_right_on_tiles(CUSTOM_OPS);
            BURNS_KERNELS.iter().for_each(Door::assert_right_in_every_layout);
        }
        DROP_IN.iter().for_each(Door::assert_right_in_every_layout);
        let report = burn_tile::report();
        let convolutions = || report.rows().iter().filter(|row| row.problem.starts_with("conv "));
        if role == "first" {
            // A self-check's pass is the first thing in our namespace.
            let x = Host::integers([2, 2], 1).upload();
            ops::matmul_with(x.clone(), x, plan(STAGED, "whole")).unwrap();
            let mut store = Store::<String, String>::new(StoreOptions::new().storage(Namespace::from(our_namespace())));
            let plans: HashMap<_, _> = convolutions().filter_map(|row| Some((&row.bucket, row.plan?))).collect();
            for (bucket, plan) in plans {
                store.insert(bucket.clone(), format!("r2 {plan}")).unwrap();
                store.insert(format!("{bucket} against Burn"), "r2 burn".into()).unwrap();
            }
        }
        convolutions().any(|row| row.reason == Some(burn_tile::Reason::TimedFaster)).to_string()
    });
    let cache = Cache::new();
    assert_eq!(["first", "second"].map(|role| cache.run(role, &[]).answer), ["false", "true"]);
}

/// No fuser mends windows where they are made, so the ops meet them as they are.
#[test]
fn with_no_install() {
    isolated(FORCED, || assert_right_on_tiles(CUSTOM_OPS));
}

#[test]
fn windows_are_read_back_and_multiplied_as_they_are() {
    installed(&[], || {
        let windows = Host::from_fn([2, 3], |at| at as f64).upload().unfold::<3, _>(1, 2, 2);
        assert_eq!(Host::read(windows).values, [0.0, 1.0, 3.0, 4.0]);

        let (signal, window) = (Host::integers([2, 1001], 1), Host::integers([1, 1, 400], 2));
        let sample = |at: usize| signal.values[at / 1600 * 1001 + at / 400 % 4 * 160 + at % 400];
        let frames = signal.upload().unfold::<3, _>(1, 400, 160) * window.upload();
        Host::from_fn([2, 4, 400], |at| sample(at) * window.values[at % 400]).assert_is(frames);

        let integers = Tensor::<2, Int>::from_data([[0, 1, 2], [3, 4, 5]], &Device::default()).unfold::<3, _>(1, 2, 2);
        assert_eq!(integers.clone().into_data().iter().collect::<Vec<i32>>(), [0, 1, 3, 4]);
        let odd = Tensor::<2, Bool>::from_data([[false, true, false], [true, false, true]], &Device::default());
        assert_eq!(odd.unfold::<3, _>(1, 2, 2).into_data().iter().collect::<Vec<bool>>(), [false, true, true, false]);
    });
}
