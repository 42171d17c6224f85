//! Every public item, used as an outside program would, with its signature spelt out. Programs that are written
//! against a release must keep working, so add to this file and change nothing in it.

use std::collections::HashSet;
use std::time::Duration;

use burn::module::Param;
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{LayerNormConfig, LinearConfig, RmsNormConfig};
use burn::prelude::*;
use burn::tensor::DType;
use burn::tensor::ops::ConvOptions;
use burn_tile::nn::{LayerNorm, Linear, LossHead, PackedLinear, RmsNorm};
use burn_tile::ops::{self, Activation, Candidate, Custom, LossOptions, PackedWeight, remote};
use burn_tile::{Config, Determinism, Error, Mode, ParsePlanError, Plan, Refusal, Report, Row, Source, Tune};

use crate::process::{FORCED, isolated};

type Matrix = Tensor<2>;
type Vector = Tensor<1>;
type Labels = Tensor<1, Int>;
type Fallible<T> = Result<T, Error>;

fn ones<const D: usize>(shape: [usize; D]) -> Tensor<D> {
    Tensor::ones(shape, &Device::flex())
}

#[track_caller]
fn assert_all<const D: usize>(expected: f32, tensor: Tensor<D>) {
    let values: Vec<f32> = tensor.into_data().iter().collect();
    assert!(!values.is_empty() && values.iter().all(|it| (it - expected).abs() < 1e-4), "{values:?}");
}

fn is_plain_data<T: Clone + std::fmt::Debug + PartialEq + Send + Sync + 'static>() {}

fn is_key<T: Copy + std::fmt::Debug + Eq + std::hash::Hash + Send + Sync>() {}

#[test]
fn settings_plans_errors_and_the_report() {
    isolated(FORCED, || {
        let config: Config = Config::from_env().unwrap().with_mode(Mode::Force).with_tune(Tune::Off);
        let Config { mode, tune, determinism, .. } = config.clone().with_determinism(Determinism::Repeatable);
        assert!(![Mode::Auto, Mode::Off].contains(&mode) && ![Tune::Lazy, Tune::Full].contains(&tune));
        assert!(![Determinism::Off, Determinism::BatchInvariant].contains(&determinism) && config != Config::default());
        let installed: [Fallible<()>; 2] = [burn_tile::install_with(config), burn_tile::install()];
        assert_eq!(installed, [Ok(()), Ok(())]);

        let x = Matrix::ones([2, 2], &Device::default());
        let candidates: Vec<Candidate> = ops::matmul_plans(&x, &x).unwrap();
        let Candidate { plan, estimate, .. } = candidates[0];
        assert!(estimate > Duration::ZERO && HashSet::from([plan]).contains(&plan.to_string().parse().unwrap()));
        assert_eq!(serde_json::from_value::<Plan>(serde_json::to_value(plan).unwrap()).unwrap(), plan);
        let misspelt: Box<dyn std::error::Error> = Box::<ParsePlanError>::new("x".parse::<Plan>().unwrap_err());
        assert!(misspelt.to_string().contains("seven words"));
        assert_all(2.0, ops::matmul_with(x.clone(), x.clone(), plan).unwrap());

        let report: Report = burn_tile::report();
        let [Row { device, problem, calls: 1u64, plan: Some(_), source: Some(source), reason: None, .. }] =
            report.rows()
        else {
            panic!("{report}")
        };
        assert!(report.to_string().contains(device.as_str()) && problem.starts_with("matmul"));
        assert!(*source == Source::Pinned && ![Source::Model, Source::Tuned, Source::Stored].contains(source));
        assert!(report.tile_launches() == 1u64 && serde_json::to_value(&report).is_ok());

        let too_wide = "m1x128x1 n1x128x1 k1x1x1 v1 fma direct whole".parse().unwrap();
        assert_eq!(describe(&ops::matmul_with(x.clone(), x, too_wide).unwrap_err()), "units in a cube");
        assert!(describe(&remote::attach(&Device::flex()).unwrap_err()).contains("not a remote device"));
        let _: fn() -> _ = || burn::server::RemoteServer::new([Device::default()]).with_custom_ops(remote::handlers());
        is_plain_data::<(Config, Report, Row, Candidate, LossOptions, Error, Refusal, ParsePlanError)>();
        is_key::<(Plan, Source, Activation, burn_tile::tile::Role)>();
        assert_eq!(<(Mode, Tune, Determinism)>::default(), (Mode::Auto, Tune::Lazy, Determinism::Off));
        let _: [fn(&(dyn std::error::Error + 'static)) -> bool; 2] = [|it| it.is::<Error>(), |it| it.is::<Refusal>()];
        let relu: Activation = serde_json::from_value(serde_json::to_value(Activation::Relu).unwrap()).unwrap();
        assert!(relu == Activation::Relu && serde_json::to_value((source, &report.rows()[0])).is_ok());
    });
}

fn describe(error: &Error) -> String {
    match error {
        Error::InstalledLate => String::new(),
        Error::Registration(text) | Error::NotServed(text) => text.clone(),
        Error::UnknownSetting { variable, value, known, .. } => [*variable, value, known].concat(),
        Error::Operands { operation, cause, first, second, .. } => [*operation, cause, first, second].concat(),
        Error::Shape { operation, cause, .. } | Error::Option { operation, cause, .. } => [*operation, cause].concat(),
        Error::UnsupportedDtype { dtype, device, .. } => [*dtype, device].concat(),
        Error::Plan { plan, device, .. } if device.is_empty() => Plan::to_string(plan),
        Error::TooLarge { device, .. } if device.is_empty() => String::clone(device),
        Error::TooLarge { refusal, .. } | Error::Plan { refusal, .. } => match refusal {
            Refusal::Limit { what, needed: 1u64.., limit: 0u64.., .. } => what.to_string(),
            Refusal::Missing(feature) => feature.clone(),
            Refusal::Malformed(rule) => rule.to_string(),
            other => other.to_string(),
        },
        other => other.to_string(),
    }
}

#[test]
#[allow(clippy::type_complexity, reason = "the types are what is tested")]
fn functions() {
    isolated(FORCED, || {
        let (x, w, each) = (|| ones([2, 4]), || ones([4, 4]), || ones([4]));
        let (labels, chance) = (|| Labels::from_data([0, 3], &Device::flex()), 4f32.ln());
        let options = &LossOptions::default().with_ignored(3i64).with_smoothing(0.5f32);

        let f: fn(Matrix, Matrix) -> Matrix = ops::matmul;
        assert_all(4.0, f(x(), w()));
        let f: fn(Matrix, Matrix) -> Fallible<Matrix> = ops::try_matmul;
        assert_all(4.0, f(x(), w()).unwrap());
        let f: fn(Matrix, Matrix, Matrix) -> Fallible<Matrix> = ops::matmul_accumulate;
        assert_all(5.0, f(x(), x(), w()).unwrap());
        let f: fn(Matrix, Matrix, Option<Vector>) -> Matrix = ops::linear;
        assert_all(5.0, f(x(), w(), Some(each())));
        let f: fn(Matrix, Matrix, Option<Vector>, Activation) -> Fallible<Matrix> = ops::linear_with;
        for activation in [Activation::Relu, Activation::Gelu, Activation::GeluApproximate, Activation::Silu] {
            assert_all(0.0, f(x() * -9.0, w(), None, activation).unwrap());
        }

        let [f, g]: [fn(Matrix, usize) -> Matrix; 2] = [ops::softmax, ops::log_softmax];
        assert_all(0.25, f(x(), 1));
        assert_all(-chance, g(x(), 1));
        let f: fn(Matrix, Vector, Option<Vector>, f64) -> Matrix = ops::layer_norm;
        assert_all(1.0, f(x(), each(), Some(each()), 1e-5));
        let f: fn(Matrix, Vector, f64) -> Matrix = ops::rms_norm;
        assert_all(1.0, f(x(), each(), 1e-5));
        let f: fn(Matrix, Matrix, Vector, Option<Vector>, f64) -> Fallible<(Matrix, Matrix)> = ops::add_layer_norm;
        assert_all(2.0, f(x(), x(), each(), None, 1e-5).unwrap().1);
        let f: fn(Matrix, Matrix, Vector, f64) -> Fallible<(Matrix, Matrix)> = ops::add_rms_norm;
        assert_all(1.0, f(x(), x(), each(), 1e-5).unwrap().0);

        let f: fn(Matrix, Labels) -> Vector = ops::cross_entropy;
        assert_all(chance, f(x(), labels()));
        let f: fn(Matrix, Labels, &LossOptions) -> Fallible<Vector> = ops::cross_entropy_with;
        assert_all(chance, f(x(), labels(), options).unwrap());
        let f: fn(Matrix, Matrix, Labels) -> Vector = ops::linear_cross_entropy;
        assert_all(chance, f(x(), w(), labels()));
        let f: fn(Matrix, Matrix, Option<Vector>, Labels, &LossOptions) -> Fallible<Vector> =
            ops::linear_cross_entropy_with;
        assert_all(chance, f(x(), w(), Some(each()), labels(), options).unwrap());
        let f: fn(Matrix, &[Matrix], Labels, &LossOptions) -> Fallible<Vector> = ops::sharded_linear_cross_entropy;
        assert_all(8f32.ln(), f(x(), &[w(), w()], labels(), options).unwrap());

        let f: fn(Tensor<3>, Tensor<3>, Option<Vector>, ConvOptions<1>) -> Fallible<Tensor<3>> = ops::conv1d;
        assert_all(2.0, f(ones([1, 1, 3]), ones([1, 1, 2]), None, ConvOptions::new([1], [0], [1], 1)).unwrap());
        let f: fn(Tensor<4>, Tensor<4>, Option<Vector>, ConvOptions<2>) -> Fallible<Tensor<4>> = ops::conv2d;
        assert_all(1.0, f(ones([1; 4]), ones([1; 4]), None, ConvOptions::new([1; 2], [0; 2], [1; 2], 1)).unwrap());

        let packed: [PackedWeight; 2] = [ops::pack(w()), ops::pack_with(w(), [2usize, 2]).unwrap()];
        let described: ([usize; 2], Option<[usize; 2]>, DType, Device) =
            (packed[0].dims(), packed[0].tile(), packed[0].dtype(), packed[0].device());
        assert_eq!(described, ([4, 4], None, DType::F32, Device::flex()));
        assert!(format!("{:?}", packed[0]).contains("[4, 4]"));
        assert_all::<2>(1.0, packed[0].clone().unpack());
        let f: fn(Matrix, &PackedWeight, Option<Vector>, Activation) -> Fallible<Matrix> = ops::packed_linear;
        assert_all(4.0, f(x(), &packed[1], None, Activation::Identity).unwrap());

        let f: fn(&[Matrix]) -> Fallible<Matrix> = ops::custom::<kernel::Outer>;
        assert_all(4.0, f(&[x(), ones([4, 1]), w()]).unwrap());
        assert_eq!((kernel::Outer::NAME, kernel::Outer::ROLES.len()), ("outer", 3));
    });
}

mod kernel {
    use burn_tile::tile::cubecl::{self, prelude::*};
    use burn_tile::tile::{Kernel, Operands, Role, Tile};

    use super::{Custom, Matrix};

    pub struct Outer;

    #[cube]
    impl Kernel for Outer {
        fn add_terms(tile: &mut Tile, operands: &Operands) {
            #[unroll]
            for row in 0..tile.rows() {
                #[unroll]
                for column in 0..tile.columns() {
                    tile.add(row, column, operands.value(0usize, row) * operands.value(2usize, column));
                }
            }
        }
    }

    impl Custom for Outer {
        const NAME: &str = "outer";
        const ROLES: &[Role] = &[Role::Rows, Role::Terms, Role::Columns];

        fn on_burn(operands: &[Matrix]) -> Matrix {
            operands[0].clone().matmul(operands[2].clone())
        }

        fn gradient(nth: usize, operands: &[Matrix], output: Matrix) -> Matrix {
            match nth {
                0 => output.matmul(operands[2].clone().transpose()),
                1 => operands[1].zeros_like(),
                _ => operands[0].clone().transpose().matmul(output),
            }
        }
    }
}

#[test]
fn modules() {
    isolated(FORCED, || {
        let (device, x) = (&Device::flex(), || ones([2, 4]));
        let config = &LinearConfig::new(4, 4).with_initializer(burn::module::Initializer::Ones);
        let is_module =
            |module: &dyn std::fmt::Display, parameters: usize| parameters > 0 && !module.to_string().is_empty();

        for layer in [Linear::new(config, device), config.init(device).into()] {
            let _: (&Param<Matrix>, &Option<Param<Vector>>) = (&layer.weight, &layer.bias);
            assert!(is_module(&layer, layer.num_params()));
            assert_all(0.0, layer.with_activation(Activation::Relu).forward(-x()));
        }
        for layer in [PackedLinear::new(config, device), config.init(device).into()] {
            let _: (&PackedWeight, burn::nn::Linear) = (layer.weight(), layer.unpack());
            assert!(is_module(&layer, layer.num_params()));
            assert_all(5.0, layer.with_activation(Activation::default()).forward(x()));
        }
        let norm = LayerNorm::new(&LayerNormConfig::new(4), device);
        let _: (&Param<Vector>, &Option<Param<Vector>>) = (&norm.gamma, &norm.beta);
        assert!(is_module(&norm, norm.num_params()));
        assert_all(2.0, norm.forward(x()) + norm.forward_residual(x(), x()).1);
        let norm = RmsNorm::new(&RmsNormConfig::new(4), device);
        let _: &Param<Vector> = &norm.gamma;
        assert!(is_module(&norm, norm.num_params()));
        assert_all(3.0, norm.forward(x()) + norm.forward_residual(x(), x()).1);
        let head = LossHead::new(config, &CrossEntropyLossConfig::new(), device);
        let _: (&Param<Matrix>, &Option<Param<Vector>>) = (&head.weight, &head.bias);
        assert!(is_module(&head, head.num_params()));
        assert_all(5.0, head.logits(x()));
        assert_all(4f32.ln(), head.forward(x(), Labels::from_data([0, 3], device)));
    });
}

#[test]
fn every_exported_name_is_in_this_file() {
    let words = |text: &'static str| text.split(|it: char| !it.is_alphanumeric() && it != '_');
    let used: HashSet<&str> = words(include_str!("public_api.rs")).collect();
    let modules = [
        include_str!("../../src/lib.rs"),
        include_str!("../../src/nn/mod.rs"),
        include_str!("../../src/ops/mod.rs"),
        include_str!("../../src/ops/remote.rs"),
        include_str!("../../src/tile/mod.rs"),
    ];
    let exports = modules.iter().flat_map(|source| source.split("\npub use ").skip(1));
    let lists = exports.map(|export| export.split(';').next().unwrap().rsplit("::").next().unwrap());
    let names: Vec<&str> = lists.flat_map(words).filter(|name| !name.is_empty()).collect();
    let unused: Vec<_> = names.iter().filter(|name| !used.contains(**name)).collect();
    assert!(names.len() > 50 && unused.is_empty(), "{unused:?} of {names:?}");
}
