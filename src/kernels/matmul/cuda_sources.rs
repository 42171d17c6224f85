//! The H100's plans as CUDA C++, made with no GPU. `scripts/dev/check-ptx.sh` compiles what this writes.

use std::cell::RefCell;
use std::path::Path;
use std::sync::Arc;

use cubecl::ir::OpaqueType;
use cubecl::ir::features::TypeUsage;
use cubecl::prelude::*;
use cubecl::server::Handle;
use cubecl::{Compiler, define_kernel};
use cubecl_cpp::cuda::arch::CudaArchitecture;
use cubecl_cpp::cuda::mma::CudaCmmaCompiler;
use cubecl_cpp::shared::{CompilationOptions, CppCompiler, CppSupportedFeatures, register_wmma_features};
use cubecl_cpp::target::Cuda;

use super::kernel::tile_product;
use super::{Launch, Product, ProductFamily};
use crate::Determinism;
use crate::signature::Signature;
use crate::testing::{self, gpu_problems};
use crate::tile::{
    Accumulator, Element, Executor, FactorsLaunch, Hardware, Launcher, Load, Merge, OutputLaunch, Plan, Producer,
    Refusal, Rows, Sink, Split,
};
use crate::tune::{Candidate, bucket, rank};

/// Compiles where a [`Launch`] would launch.
struct Export<'a>(Launch<'a>, RefCell<String>);

impl Producer for Export<'_> {
    fn launcher(&self) -> &Launcher<'_> {
        self.0.launcher()
    }

    fn width(&self) -> usize {
        self.0.width()
    }

    fn launch<K: Sink>(&self, output: OutputLaunch<K>, address: AddressType) -> Result<(), Refusal> {
        let (Product { lhs, rhs, .. }, Launcher { executor, plan, grid }) = (self.0.product, self.launcher());
        let ((blueprint, [left, right], types), p) = (self.0.specialisation(), plan.partitioning);
        let kernel = tile_product::create_dummy_kernel::<K>(
            Arc::new(hopper_properties(&executor.client)),
            executor.client.target_properties_shared(),
            CubeCount::new_single(),
            CubeDim::new_1d(blueprint.units as u32),
            address,
            left,
            right,
            output,
            FactorsLaunch::new(lhs.argument(p.m, plan, left), rhs.argument(p.n, plan, right)),
            grid.argument(),
            blueprint,
            types,
        );
        let mut definition = define_kernel(&kernel).unwrap();
        definition.settings.execution_mode = ExecutionMode::Unchecked;
        let hopper = CppSupportedFeatures { grid_constants: true, fast_math: true, ..Default::default() };
        let options = CompilationOptions { supports_features: hopper, ..Default::default() };
        self.1.replace(CppCompiler::<Cuda>::default().compile(definition, &options).unwrap().to_string());
        Ok(())
    }
}

/// The local device's properties, with the types and matrix instructions that expansion checks for.
fn hopper_properties(client: &Client) -> DeviceProperties {
    let mut properties = client.properties().clone();
    cubecl_cpp::register_supported_types(&mut properties);
    properties.register_type_usage(Element::F32.in_fragments(), TypeUsage::Conversion);
    properties.register_opaque_type(OpaqueType::Barrier);
    properties.register_opaque_type(OpaqueType::TensorMap);
    let hopper = CudaArchitecture { version: 90, tensor_cores: true };
    register_wmma_features(CudaCmmaCompiler::Cpp.supported_cmma_combinations(&hopper), &mut properties);
    properties
}

/// The buffers are names with no memory behind them, since nothing runs.
fn source(client: &Client, hardware: &Hardware, problem: &Signature, plan: Plan) -> String {
    let stream = client.empty(16).stream;
    let buffer = |len: usize, element: Element| {
        Handle::new(client.service_id(), stream, (len * element.bytes()).next_multiple_of(16) as u64)
    };
    let product = testing::product(problem, |len| buffer(len, problem.element));
    let executor = Executor { hardware: hardware.clone(), ..Executor::of(client) };
    let export = Export(Launch::new(&executor, &product, plan).unwrap(), RefCell::default());
    let columns = problem.space.n;
    let rows = |element| Rows { buffer: buffer(problem.space.cells(), element), element, columns, pitch: columns };
    let store = |element| export.run_whole((), rows(element).store(false, export.width(), hardware)?);
    match plan.merge {
        Merge::Atomic(_) => {
            export.run_whole((), Accumulator::seeded(rows(Element::F32)).into_sink(export.width(), hardware).unwrap())
        }
        Merge::Workspace(_) => store(Element::F32),
        Merge::Whole | Merge::StreamK(_) => store(problem.element),
    }
    .unwrap();
    export.1.take()
}

#[test]
fn every_h100_pick_compiles_to_cuda() {
    let client = testing::client();
    for problem in gpu_problems() {
        // Under the default compiler's limits, the untimed pick and the best plan; and the best TMA plan.
        let kinds = [
            (false, (|it| it.runs_untimed) as fn(&Candidate) -> bool),
            (false, |_| true),
            (true, |it| matches!(it.plan.load, Load::Tma(_))),
        ];
        for (tma, is_wanted) in kinds {
            let hardware = Hardware::h100(tma);
            let plans = rank(&ProductFamily::AnyLoad, &bucket(&problem), &hardware, Determinism::Off);
            let plan = plans.into_iter().find(is_wanted).unwrap().plan;
            let source = source(&client, &hardware, &problem, plan);
            assert!(source.contains("__global__"), "{problem}: {plan}");
            if let Some(folder) = std::env::var_os("BURN_TILE_TEST_CUDA_SOURCES") {
                let name = format!("{problem} {plan}.cu");
                std::fs::write(Path::new(&folder).join(name), source).unwrap();
            }
        }
    }
}
