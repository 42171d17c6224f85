//! Every operand of the table's small samples, in every layout that Burn's views make, against Burn's CPU backend.

use std::collections::HashMap;

use burn::backend::tensor::FloatTensor;
use burn::backend::{DispatchTensor, TensorMetadata};
use burn::prelude::*;
use burn::tensor::{DType, Slice};
use burn_autodiff::Autodiff;
use burn_autodiff::checkpoint::{base::Checkpointer, strategy::NoCheckpointing};
use burn_autodiff::grads::Gradients;
use burn_autodiff::ops::{Backward, Ops};
use burn_cubecl::Cube;
use burn_std::Metadata;
use burn_tile::ops;
use burn_tile::ops::table::{self, Door, SMALL, SmallSample, Supplier};
use cubecl_environment::persistence::{Namespace, Store, StoreOptions};

use crate::process::{Cache, FORCED, as_child, installed, isolated};
use crate::reference::Host;
use crate::support::reinterpret;
use crate::support::{STAGED, plan};
use crate::tuning::our_namespace;
use crate::twin::assert_close_beside;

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

/// Supplies one call's operands, each in the next layout, and gathers its result and gradients.
struct Views {
    device: Device,
    made: usize,
    gradients: Vec<ReadGradient>,
}

impl Supplier for Views {
    fn floats(&mut self, shape: &[usize], learns: bool) -> DispatchTensor {
        match *shape {
            [a] => self.view([a], learns),
            [a, b] => self.view([a, b], learns),
            [a, b, c] => self.view([a, b, c], learns),
            _ => self.view::<4>(shape.try_into().unwrap(), learns),
        }
    }

    /// A vector has three layouts: dense, strided and broadcast.
    fn indices(&mut self, count: usize, below: usize) -> Tensor<1, Int> {
        self.made += 1;
        let stored = |count: usize| {
            let indices = (0..count).map(|at| ((5 * at + 1) % below.max(1)) as i32).collect();
            Tensor::<1, Int>::from_data(TensorData::new(indices, [count]), &self.device)
        };
        match self.made % 3 {
            1 if count > 0 => stored(2 * count).unfold::<2, _>(0, 1, 2).squeeze_dim(1),
            2 if count > 0 => stored(1).expand([count]),
            _ => stored(count + 1).slice(s![1..]),
        }
    }
}

impl Views {
    fn view<const D: usize>(&mut self, shape: [usize; D], learns: bool) -> DispatchTensor {
        self.made += 1;
        let dtype = if self.device == Device::flex() { DType::F64 } else { DType::F32 };
        let stored = |shape| Host::noise(shape, DType::F16, self.made as u64).upload_as(dtype, &self.device);
        let mut view = LAYOUTS[self.made % LAYOUTS.len()].view(shape, &stored);
        assert_eq!(view.dims(), shape);
        if learns {
            view = view.autodiff().require_grad();
            let leaf = view.clone();
            self.gradients.push(Box::new(move |all| match leaf.grad(all) {
                Some(gradient) => Host::read(gradient).flat(),
                None => Host::from_fn(shape, |_| 0.0).flat(),
            }));
        }
        view.into_dispatch()
    }

    fn run(mut self, sample: &SmallSample, sizes: [usize; 4]) -> Vec<Host<1>> {
        let result = (sample.call)(&mut self, sizes).unwrap();
        match result.rank() {
            1 => self.finish::<1>(Tensor::from_dispatch(result)),
            2 => self.finish::<2>(Tensor::from_dispatch(result)),
            3 => self.finish::<3>(Tensor::from_dispatch(result)),
            _ => self.finish::<4>(Tensor::from_dispatch(result)),
        }
    }

    /// The result, then each leaf's gradient under an upstream gradient that has a layout of its own.
    fn finish<const D: usize>(&mut self, result: Tensor<D>) -> Vec<Host<1>> {
        let mut read = vec![Host::read(result.clone()).flat()];
        if !self.gradients.is_empty() {
            let upstream = Tensor::<D>::from_dispatch(self.view(result.dims(), false));
            let all = match self.device == Device::flex() {
                true => (result * upstream.autodiff()).backward(),
                false => with_upstream(result, upstream).backward(),
            };
            read.extend(self.gradients.drain(..).map(|gradient| gradient(&all)));
        }
        read
    }
}

/// Any operation on the result would hand down a dense gradient.
fn with_upstream<const D: usize>(result: Tensor<D>, upstream: Tensor<D>) -> Tensor<D> {
    #[derive(Debug)]
    struct HandDown(FloatTensor<Cube>);

    impl Backward<Cube, 1> for HandDown {
        type State = ();

        fn backward(self, ops: Ops<(), 1>, gradients: &mut Gradients, _: &mut Checkpointer) {
            gradients.register::<Cube>(ops.parents[0].as_ref().unwrap().id, self.0);
        }
    }

    let upstream = upstream.try_into_primitive::<Cube>().unwrap();
    let result = result.try_into_primitive::<Autodiff<Cube>>().unwrap();
    let step = HandDown(upstream).prepare::<NoCheckpointing>([result.node()]).compute_bound();
    Tensor::from_primitive::<Autodiff<Cube>>(step.stateless(result.primitive().clone()))
}

fn assert_right(sample: &SmallSample, first_layout: usize, sizes: [usize; 4]) {
    let case = format!("{} of {sizes:?}, from {:?}", sample.text, LAYOUTS[(first_layout + 1) % LAYOUTS.len()]);
    println!("{case}");
    let [expected, actual] = [Device::flex(), Device::default()]
        .map(|device| Views { device, made: first_layout, gradients: Vec::new() }.run(sample, sizes));
    // A softmax's gradient is 0 under a broadcast upstream one, so both sides then hold only the rounding of terms near 1.
    assert_close_beside(1e-2, &case, &actual, &expected, DType::F32);
}

/// The layouts move on by one operand each time, so each operand meets them all.
fn assert_right_in_every_layout(sample: &SmallSample) {
    (0..LAYOUTS.len()).for_each(|first| assert_right(sample, first, SMALL));
    for (first, empty) in sample.may_be_empty.chars().enumerate() {
        let mut sizes = SMALL;
        sizes["bmkn".find(empty).unwrap()] = 0;
        assert_right(sample, first, sizes);
    }
}

fn assert_right_on_tiles(door: Door) {
    for sample in table::small(door) {
        // The drop-in may split a call among other kernels when it meets an operand in an awkward layout.
        let calls = || match door {
            Door::Custom => table::calls_on_tiles(sample.kernel),
            _ => burn_tile::report().tile_launches(),
        };
        let least = calls() + LAYOUTS.len() as u64;
        assert_right_in_every_layout(sample);
        assert!(sample.kernel.is_empty() || calls() >= least, "{}: {}", sample.text, burn_tile::report());
    }
}

#[test]
fn under_force() {
    installed(FORCED, || {
        assert_right_on_tiles(Door::Custom);
        assert_right_on_tiles(Door::DropIn);
    });
}

/// The second run finds in the store that Burn's convolutions were the faster.
#[test]
fn under_auto() {
    as_child(|role| {
        burn_tile::install().unwrap();
        if role == "first" {
            assert_right_on_tiles(Door::Custom);
            table::small(Door::Burn).for_each(assert_right_in_every_layout);
        }
        table::small(Door::DropIn).for_each(assert_right_in_every_layout);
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
    let cache = Cache::warm();
    assert_eq!(["first", "second"].map(|role| cache.run(role, &[]).answer), ["false", "true"]);
}

/// No fuser mends windows where they are made, so the ops meet them as they are.
#[test]
fn with_no_install() {
    isolated(FORCED, || assert_right_on_tiles(Door::Custom));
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
