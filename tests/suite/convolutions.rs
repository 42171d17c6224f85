//! Convolutions and their gradients, as the drop-in and as custom ops, against Burn's CPU backend.

use burn::prelude::*;
use burn::tensor::ops::{ConvOptions, ConvTransposeOptions};
use burn::tensor::{DType, module};
use burn_tile::{Error, ops};
use cubecl::ir::AddressType;

use crate::process::{Cache, FORCED, TUNED, as_child, installed, isolated};
use crate::reference::Host;
use crate::support::{calls_on_tiles, client, peak_bytes, plans_of, setting};
use crate::twin::{assert_agree, dtypes, flat, noise};

const PARTS: [&str; 3] = ["conv", "conv-input-gradient", "conv-weight-gradient"];

type Convolve = fn(Tensor<4>, Tensor<4>, Option<Tensor<1>>, ConvOptions<2>) -> Tensor<4>;
const STOCK: Convolve = module::conv2d;
const CUSTOM: Convolve = |input, weight, bias, options| ops::conv2d(input, weight, bias, options).unwrap();

#[derive(Clone, Debug)]
struct Layer {
    input: [usize; 4],
    weight: [usize; 4],
    options: ConvOptions<2>,
    channels_last: bool,
}

impl Layer {
    fn new(input: [usize; 4], weight: [usize; 4], [stride, padding, dilation]: [usize; 3]) -> Self {
        let options = ConvOptions::new([stride; 2], [padding; 2], [dilation; 2], input[1] / weight[1]);
        Self { input, weight, options, channels_last: false }
    }

    fn with_channels_last(self) -> Self {
        Self { channels_last: true, ..self }
    }

    fn random(random: &mut fastrand::Rng) -> Self {
        let (groups, kernel) = (random.usize(1..4), [(); 2].map(|()| random.usize(1..5)));
        let [stride, dilation] = [4, 3].map(|end| [(); 2].map(|()| random.usize(1..end)));
        let padding = [(); 2].map(|()| (random.usize(..4), random.usize(..4)));
        let [inputs, outputs] = [(); 2].map(|()| random.choice([1, 2, 3, 4, 8]).unwrap());
        let [height, width] = [0, 1].map(|dim| {
            let window = (kernel[dim] - 1) * dilation[dim] + 1;
            window.saturating_sub(padding[dim].0 + padding[dim].1).max(1) + random.usize(..9)
        });
        Self {
            input: [random.usize(1..4), groups * inputs, height, width],
            weight: [groups * outputs, inputs, kernel[0], kernel[1]],
            options: ConvOptions::new_with_padding(stride, padding, dilation, groups),
            channels_last: random.bool(),
        }
    }

    /// The result is read in the same order as the input, so that its gradient arrives in that order too.
    fn apply(&self, convolve: Convolve, leaves: &[Tensor<1>]) -> Tensor<1> {
        let image = |nth: usize, [a, b, c, d]: [usize; 4]| match self.channels_last {
            true => leaves[nth].clone().reshape([a, c, d, b]).permute([0, 3, 1, 2]),
            false => leaves[nth].clone().reshape([a, b, c, d]),
        };
        let output =
            convolve(image(0, self.input), image(1, self.weight), leaves.get(2).cloned(), self.options.clone());
        flat(if self.channels_last { output.permute([0, 2, 3, 1]) } else { output })
    }

    #[track_caller]
    fn assert_right(&self, convolve: Convolve, dtype: DType) {
        let lengths = [self.input.iter().product(), self.weight.iter().product(), self.weight[0]];
        let leaves: Vec<_> = lengths.into_iter().zip(1..).map(|(len, seed)| noise(len, dtype, seed)).collect();
        let case = format!("{self:?} {dtype:?}");
        assert_agree(&case, &leaves, dtype, &|it| self.apply(convolve, it), &|it| self.apply(STOCK, it));
    }
}

#[test]
fn common_layers_in_both_memory_orders() {
    installed(FORCED, || {
        let layers = [
            Layer::new([2, 3, 17, 19], [8, 3, 7, 7], [2, 3, 1]),
            Layer::new([2, 8, 9, 7], [12, 8, 3, 3], [1, 1, 1]),
            // Three positions in four meet no tap, and their gradient is zero.
            Layer::new([3, 8, 6, 8], [4, 8, 1, 1], [2, 0, 1]),
            Layer::new([2, 6, 11, 8], [6, 1, 3, 3], [1, 2, 2]),
        ];
        for layer in layers.clone() {
            layer.assert_right(STOCK, DType::F32);
            layer.with_channels_last().assert_right(STOCK, DType::F32);
        }
        assert_eq!(PARTS.map(calls_on_tiles), [2 * layers.len(); 3]);
        assert_eq!(calls_on_tiles("sum"), 2 * layers.len());
    });
}

#[test]
fn random_strides_paddings_dilations_and_groups() {
    installed(FORCED, || {
        let count = setting("BURN_TILE_TEST_LAYERS", 12);
        for seed in 0..count {
            let layer = Layer::random(&mut fastrand::Rng::with_seed(seed as u64));
            layer.assert_right([STOCK, CUSTOM][seed % 2], DType::F32);
        }
        assert_eq!(PARTS.map(calls_on_tiles), [count; 3]);
    });
}

#[test]
fn half_types_and_a_split_over_the_pixels() {
    installed(FORCED, || {
        for dtype in dtypes() {
            Layer::new([4, 2, 65, 63], [4, 2, 3, 3], [1, 1, 1]).assert_right(STOCK, dtype);
            Layer::new([2, 8, 5, 7], [8, 8, 3, 3], [2, 1, 1]).with_channels_last().assert_right(STOCK, dtype);
        }
        assert_eq!(PARTS.map(calls_on_tiles), [2 * dtypes().len(); 3]);
        let split = plans_of(PARTS[2]).into_iter().filter(|plan| plan.contains("atomic"));
        assert_eq!(split.count(), dtypes().len(), "{}", burn_tile::report());
    });
}

#[test]
fn one_dimension() {
    installed(FORCED, || {
        let leaves = [2 * 6 * 41, 4 * 3 * 5, 4].map(|len| noise(len, DType::F32, len as u64));
        for options in [ConvOptions::new([1], [2], [1], 2), ConvOptions::new_with_padding([3], [(8, 0)], [2], 2)] {
            let operands = |it: &[Tensor<1>]| (it[0].clone().reshape([2, 6, 41]), it[1].clone().reshape([4, 3, 5]));
            let stock = |it: &[Tensor<1>]| {
                let (input, weight) = operands(it);
                flat(module::conv1d(input, weight, Some(it[2].clone()), options.clone()))
            };
            let custom = |it: &[Tensor<1>]| {
                let (input, weight) = operands(it);
                flat(ops::conv1d(input, weight, Some(it[2].clone()), options.clone()).unwrap())
            };
            assert_agree("drop-in", &leaves, DType::F32, &stock, &stock);
            assert_agree("custom", &leaves, DType::F32, &custom, &stock);
        }
        assert_eq!(PARTS.map(calls_on_tiles), [4; 3]);
    });
}

/// `convolve` takes an input and a weight of these shapes and a bias of 6, and its channels may lie last.
fn assert_right_of_rank<const D: usize>(
    shapes: [[usize; D]; 2],
    channels_last: bool,
    convolve: impl Fn(Tensor<D>, Tensor<D>, Option<Tensor<1>>) -> Tensor<D>,
) {
    let leaves =
        [shapes[0].iter().product(), shapes[1].iter().product(), 6].map(|len| noise(len, DType::F32, len as u64));
    let function = |it: &[Tensor<1>]| {
        let [input, weight] = [0, 1].map(|nth| {
            let mut stored = shapes[nth];
            stored[1..].rotate_left(usize::from(channels_last));
            it[nth].clone().reshape(stored).movedim(if channels_last { D - 1 } else { 1 }, 1)
        });
        flat(convolve(input, weight, Some(it[2].clone())))
    };
    assert_agree(&format!("{shapes:?}"), &leaves, DType::F32, &function, &function);
}

#[test]
fn three_dimensions() {
    installed(FORCED, || {
        let options =
            [ConvOptions::new([1; 3], [1; 3], [1; 3], 2), ConvOptions::new([2, 1, 3], [0, 2, 1], [1, 2, 1], 2)];
        for (options, channels_last) in options.into_iter().zip([false, true]) {
            let shapes = [[2, 8, 5, 4, 7], [6, 4, 3, 2, 3]];
            assert_right_of_rank(shapes, channels_last, |x, w, b| module::conv3d(x, w, b, options.clone()));
        }
        assert_eq!(PARTS.map(calls_on_tiles), [2; 3]);
    });
}

#[test]
fn transposed_in_one_to_three_dimensions() {
    installed(FORCED, || {
        for channels_last in [false, true] {
            assert_right_of_rank([[2, 4, 9], [4, 3, 7]], channels_last, |x, w, b| {
                module::conv_transpose1d(x, w, b, ConvTransposeOptions::new([4], [2], [3], [1], 2))
            });
            // Some positions meet no tap, and hold the bias alone.
            assert_right_of_rank([[2, 8, 4, 5], [8, 6, 2, 3]], channels_last, |x, w, b| {
                module::conv_transpose2d(x, w, b, ConvTransposeOptions::new([3, 1], [0, 1], [1, 1], [1, 2], 1))
            });
            assert_right_of_rank([[1, 3, 3, 2, 4], [3, 2, 2, 3, 2]], channels_last, |x, w, b| {
                module::conv_transpose3d(x, w, b, ConvTransposeOptions::new([2; 3], [0, 1, 0], [0, 1, 1], [1; 3], 3))
            });
        }
        assert_eq!(["conv-transpose", "conv"].map(calls_on_tiles), [6, 18], "{}", burn_tile::report());
    });
}

#[test]
fn padding_hides_its_neighbours_in_memory() {
    installed(FORCED, || {
        // A window over the edge of a row would otherwise meet the end of the row before.
        let image = Host::from_fn([1, 1, 4, 4], |at| match at {
            3 => f64::NAN,
            12 => f64::INFINITY,
            _ => 1.0,
        });
        let options = ConvOptions::new([1, 1], [1, 1], [1, 1], 1);
        let output = STOCK(image.upload(), Host::from_fn([1, 1, 3, 3], |_| 1.0).upload(), None, options);
        let (nan, inf) = (f64::NAN, f64::INFINITY);
        let expected = [[4.0, 6.0, nan, nan], [6.0, 9.0, nan, nan], [inf, inf, 9.0, 6.0], [inf, inf, 6.0, 4.0]];
        Host::from_fn([1, 1, 4, 4], |at| expected[at / 4][at % 4]).assert_is(output);
        assert_eq!(calls_on_tiles("conv"), 1);
    });
}

#[test]
fn padding_past_the_range_of_32_bit_indices_does_not_wrap_round() {
    installed(FORCED, || {
        // Of three rows of output, only the middle one meets the image.
        let far = (1 << 28) + 1;
        let image = Host::integers([1, 2, 8, 4], 1);
        let options = ConvOptions::new([far, 1], [far, 0], [1, 1], 1);
        let output =
            CUSTOM(image.upload().permute([0, 3, 1, 2]), Tensor::ones([1, 4, 1, 1], &Device::default()), None, options);
        let expected = |at: usize| if at / 8 == 1 { image.values[at % 8 * 4..][..4].iter().sum() } else { 0.0 };
        Host::from_fn([1, 1, 3, 8], expected).assert_is(output);
        assert_eq!(plans_of("conv").len(), usize::from(client().features().supports_address(AddressType::U64)));
    });
}

#[test]
fn an_empty_batch_has_zero_gradients_and_an_empty_image_gives_the_bias() {
    installed(FORCED, || {
        let device = Device::default().autodiff();
        drop(Tensor::<1>::full([256], f32::NAN, &device).into_data());
        let options = ConvOptions::new([1, 1], [2, 2], [1, 1], 1);
        for convolve in [STOCK, CUSTOM] {
            let weight = Tensor::<4>::ones([4, 2, 3, 3], &device).require_grad();
            let bias = Tensor::<1>::full([4], 7.0, &device).require_grad();
            let run =
                |shape| convolve(Tensor::empty(shape, &device), weight.clone(), Some(bias.clone()), options.clone());
            let gradients = run([0, 2, 5, 5]).backward();
            Host::from_fn([4, 2, 3, 3], |_| 0.0).assert_is(weight.grad(&gradients).unwrap());
            Host::from_fn([4], |_| 0.0).assert_is(bias.grad(&gradients).unwrap());
            Host::from_fn([1, 4, 2, 3], |_| 7.0).assert_is(run([1, 2, 0, 1]));
        }
        assert_eq!(calls_on_tiles(PARTS[2]), 2);
    });
}

#[test]
fn a_weight_gradient_holds_no_copy_of_the_image() {
    installed(FORCED, || {
        crate::support::pass_self_checks();
        let options = ConvOptions::new([1, 1], [1, 1], [1, 1], 1);
        for side in [32, 256] {
            let [input, gradient] = [1, 2].map(|seed| Host::integers([2, 8, side, side], seed).upload());
            let weight = Host::integers([8, 8, 3, 3], 3).upload();
            let gradient =
                || module::conv2d_weight_backward(input.clone(), weight.clone(), gradient.clone(), options.clone());
            let (_, bytes) = peak_bytes(gradient);
            assert!((4 * 8 * 8 * 9..16 << 10).contains(&bytes), "{bytes} bytes at {side} pixels a side");
        }
        assert_eq!(calls_on_tiles(PARTS[2]), 2);
    });
}

#[test]
fn every_timed_plan_agrees_and_the_choices_are_stored() {
    as_child(|_| {
        burn_tile::install().unwrap();
        Layer::new([1, 4, 5, 3], [4, 2, 2, 2], [2, 1, 1]).with_channels_last().assert_right(STOCK, DType::F32);
        burn_tile::report().to_string()
    });
    let cache = Cache::new();
    let tuned = cache.run("", TUNED);
    assert_eq!(tuned.answer.matches("(tuned)").count(), 4, "{}", tuned.answer);
    assert!(!tuned.log.contains("dropping"), "{}", tuned.log);
    assert_eq!(cache.run("", FORCED).answer.matches("(stored)").count(), 4);
}

#[test]
fn what_is_not_served_runs_on_burn_and_says_why() {
    installed(FORCED, || {
        Layer::new([1, 1, 11, 11], [1, 1, 2, 2], [5, 0, 1]).assert_right(STOCK, DType::F32);
        assert!(burn_tile::report().to_string().contains("it needs 25 launches"), "{}", burn_tile::report());
        assert_eq!([PARTS[0], PARTS[2]].map(calls_on_tiles), [1, 1]);
    });
}

#[test]
fn auto_sets_off_no_tuning_of_burns_for_a_depthwise_layer() {
    installed(&[("BURN_TILE_TUNE", "off")], || {
        Layer::new([1, 4, 5, 5], [4, 1, 3, 3], [1, 1, 1]).assert_right(STOCK, DType::F32);
        assert_eq!(PARTS.map(calls_on_tiles), [1; 3]);
    });
}

#[test]
fn a_window_larger_than_its_padded_input_is_an_error_with_the_numbers() {
    isolated(FORCED, || {
        burn_tile::install().unwrap();
        let ones = |shape| Tensor::<4>::ones(shape, &Device::default());
        let options = ConvOptions::new([1, 1], [0, 1], [1, 3], 1);
        let numbers =
            "along dimension 3, the window spans 7 (kernel 3, dilation 3), and the padded input only 6 (1 + 4 + 1)";
        let error = ops::conv2d(ones([1, 2, 5, 4]), ones([3, 2, 3, 3]), None, options.clone()).unwrap_err();
        assert!(matches!(error, Error::Shape { .. }) && error.to_string().contains(numbers), "{error}");
        let error = STOCK(ones([1, 2, 5, 4]), ones([3, 2, 3, 3]), None, options.clone()).try_into_data().unwrap_err();
        assert!(error.to_string().contains(numbers), "{error}");

        let error = ops::conv2d(ones([1, 3, 9, 9]), ones([3, 2, 3, 3]), None, options.clone()).unwrap_err();
        assert!(
            error.to_string().contains("[3, 2, 3, 3] in 1 groups does not fit an input of [1, 3, 9, 9]"),
            "{error}"
        );
        let bias = Tensor::ones([4], &Device::default());
        let error = ops::conv2d(ones([1, 2, 9, 9]), ones([3, 2, 3, 3]), Some(bias), options.clone()).unwrap_err();
        assert!(error.to_string().contains("bias is [4]"), "{error}");
        Host::from_fn([1, 1, 1, 1], |_| 3.0).assert_is(STOCK(ones([1, 1, 3, 5]), ones([1, 1, 3, 3]), None, options));
    });
}
