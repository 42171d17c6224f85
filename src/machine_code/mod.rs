//! Any launch as a GPU's compiler gets it, with no GPU. `scripts/dev/machine-code.sh` asks, and assembles the answers.

mod devices;
#[cfg(cubecl_llvm)]
mod llvm;
mod mock;
mod radv;

use std::collections::HashMap;
use std::fs;
use std::path::PathBuf;

use burn::backend::DType;
use burn::backend::ops::FloatTensorOps;
use burn::backend::quantization::{QParamTensor, QuantScheme, QuantValue, ScaleDtype};
use burn_cubecl::tensor::{CubeTensor, QParams};
use burn_cubecl::{CubeBackend, CubeDevice};
use burn_std::Metadata;
use serde::Deserialize;

use self::devices::Target;
use crate::bridge::element_wise;
use crate::bridge::max_pool::max_pool;
use crate::bridge::top_k::top_k;
use crate::bridge::{Choice, Matmul, Reduce, packing};
use crate::kernels::element_wise::Function;
use crate::kernels::max_pool::Windows;
use crate::kernels::reduce::Reducer;
use crate::tile::{CudaCompiler, Hardware, Plan};
use crate::tune::Tuner;

#[derive(Deserialize)]
struct Request {
    target: Target,
    jobs: Vec<Job>,
}

#[derive(Deserialize)]
struct Job {
    folder: PathBuf,
    op: String,
    dtype: String,
    extents: [usize; 3],
    layout: String,
    plan: Option<Plan>,
}

impl Job {
    fn run(&self, tuner: &Tuner) {
        let ([m, n, k], client) = (self.extents, &tuner.client);
        let dtype = [DType::F32, DType::F16, DType::BF16].into_iter().find(|it| it.name() == self.dtype).unwrap();
        let empty = |shape: &[usize], dtype: DType| {
            let layout = client.empty_tensor(shape.to_vec().into(), dtype.size());
            let metadata = Metadata::new(shape.to_vec(), layout.strides);
            CubeTensor::new(client.clone(), layout.memory, metadata, CubeDevice::Cuda(Default::default()), dtype)
        };
        let matrix = |[rows, columns]: [usize; 2], side: usize| match &self.layout[side..=side] {
            "T" => CubeBackend::float_swap_dims(empty(&[columns, rows], dtype), 0, 1),
            _ => empty(&[rows, columns], dtype),
        };
        let (lhs, rhs, choice) = (matrix([m, k], 0), matrix([k, n], 1), self.plan.map_or(Choice::Tile, Choice::Pinned));
        let product = || Matmul::new(tuner, &lhs, &rhs).unwrap();
        match self.op.as_str() {
            "matmul" => drop(product().compute(choice).unwrap()),
            "matmul-bias-exp" => crate::fusion::with_bias_and_exp(&product(), choice, &empty(&[1, n], dtype)),
            "packed-matmul" => {
                let packed = packing::pack(rhs.clone(), [32, 32]);
                mock::take_launches(client);
                Matmul::layer(tuner, &lhs, &packed, false, n).compute(choice).unwrap();
            }
            "q4-matmul" | "q8-matmul" => {
                let value = if self.op == "q4-matmul" { QuantValue::Q4F } else { QuantValue::Q8F };
                let is_transposed = &self.layout[1..] == "T";
                let codes = quantized(if is_transposed { [n, k] } else { [k, n] }, value, empty);
                let rhs = if is_transposed { CubeBackend::float_swap_dims(codes, 0, 1) } else { codes };
                Matmul::new(tuner, &lhs, &rhs).unwrap().compute(choice).unwrap();
            }
            "sum" => drop(Reduce::of_tensor(tuner, Reducer::Sum, &lhs, &[1]).compute().unwrap()),
            "topk" => drop(top_k(tuner, &lhs, 1, n, DType::I32).unwrap()),
            "remainder" => drop(element_wise::apply(tuner, Function::Remainder, [&lhs, &lhs], &[m, k]).unwrap()),
            "max-pool" => {
                let windows = [Windows { taps: 3, stride: 2, padding: 1, dilation: 1 }; 2];
                let image = burn_cubecl::ops::permute_nhwc_to_nchw(empty(&[m.div_ceil(32 * 32), 32, 32, k], dtype));
                drop(max_pool(tuner, &image, windows, &[m.div_ceil(32 * 32), k, 16, 16], Some(DType::I32)).unwrap());
            }
            name => crate::ops::samples::run_named(name, self.extents, dtype, tuner, empty),
        }
    }
}

/// In blocks of 32 along its rows, with f16 scales.
fn quantized(
    [rows, columns]: [usize; 2],
    value: QuantValue,
    empty: impl Fn(&[usize], DType) -> CubeTensor,
) -> CubeTensor {
    let scheme = QuantScheme::default().with_value(value).per_block([32], ScaleDtype::F16);
    let (words, blocks) = (columns / scheme.num_quants(), columns.div_ceil(32));
    let CubeTensor { client, handle, device, .. } = empty(&[rows * (words + blocks)], DType::U32);
    let metadata = Metadata::new([rows, blocks], [blocks, 1]);
    let scales = QParamTensor { offset_start: 4 * rows * words, offset_end: 0, metadata, dtype: DType::F16 };
    let (shape, strides) = ([rows, columns].into(), [words, 1].into());
    CubeTensor::new_quantized(
        client,
        handle,
        shape,
        device,
        strides,
        DType::QFloat(scheme),
        QParams { scales, global: None },
    )
}

#[test]
#[ignore = "a part of scripts/dev/machine-code.sh"]
fn export() {
    let path = std::env::var_os("BURN_TILE_MACHINE_CODE").expect("the script names its request");
    let request: Request = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    let tuner = Tuner::of(&mock::client(request.target));
    tuner.assume_checks_pass();
    let mut compiled = HashMap::new();
    for job in request.jobs {
        let before = crate::report().rows().to_vec();
        job.run(&tuner);
        let mut launches = Vec::new();
        for (nth, (kernel, cubes)) in mock::take_launches(&tuner.client).into_iter().enumerate() {
            let (name, threads, (code, shared)) = compiled.entry(kernel.id()).or_insert_with(|| {
                let definition = cubecl::define_kernel(&*kernel).unwrap();
                let (name, threads) =
                    (definition.settings.kernel_name.clone(), definition.settings.cube_dim.num_elems());
                (name, threads, devices::compile(request.target, definition))
            });
            fs::write(job.folder.join(format!("{nth}.source")), code).unwrap();
            launches.push(serde_json::json!({ "kernel": name, "cubes": cubes, "threads": threads, "shared": shared }));
        }
        let rows: Vec<_> = crate::report().rows().iter().filter(|it| !before.contains(it)).cloned().collect();
        let answer = serde_json::json!({ "launches": launches, "rows": rows });
        fs::write(job.folder.join("launches.json"), answer.to_string()).unwrap();
    }
}

#[test]
fn the_emulated_h100_is_the_one_that_cubecl_describes() {
    let name = Hardware::h100(CudaCompiler::Cpp).name;
    let described = |target| Hardware { name: name.clone(), ..Hardware::of(&devices::properties(target)) };
    assert_eq!(described(Target::Cpp), Hardware::h100(CudaCompiler::Cpp));
    #[cfg(cubecl_llvm)]
    assert_eq!(described(Target::Llvm), Hardware::h100(CudaCompiler::Llvm));
}
