//! A device that keeps each kernel launched on it, and runs none. Its buffers have no memory behind them.

use std::any::Any;
use std::sync::{Arc, Mutex, OnceLock};

use cubecl::prelude::{Client, CubeCount};
use cubecl_common::bytes::Bytes;
use cubecl_common::device::{DeviceId, DeviceService, ServiceId};
use cubecl_common::profile::ProfileDuration;
use cubecl_environment::future::DynFut;
use cubecl_environment::stream::StreamId;
use cubecl_server::allocator::PitchedMemoryLayoutPolicy;
use cubecl_server::dry_run::LaunchMode;
use cubecl_server::kernel::CubeKernel;
use cubecl_server::logging::ServerLogger;
use cubecl_server::memory_management::{ManagedMemoryHandle, MemoryAllocationMode, StreamMemoryReport};
use cubecl_server::server::{
    BufferBinding, CopyDescriptor, KernelArguments, ProfileError, ProfilingToken, Server, ServerCommunication,
    ServerError, ServerStorage, ServerUtilities,
};
use cubecl_server::storage::{BytesResource, BytesStorage, ManagedResource};

use super::devices::{Target, properties, target_properties};

static TARGET: OnceLock<Target> = OnceLock::new();
static LAUNCHES: Mutex<Vec<(Box<dyn CubeKernel>, u64)>> = Mutex::new(Vec::new());

/// A process has one mock.
pub fn client(target: Target) -> Client {
    TARGET.set(target).unwrap();
    Client::load::<Mock>(DeviceId { type_id: 0, index_id: 0 })
}

/// The launches since the last call, each with its cubes.
pub fn take_launches(client: &Client) -> Vec<(Box<dyn CubeKernel>, u64)> {
    cubecl::future::block_on(client.sync()).unwrap();
    std::mem::take(&mut LAUNCHES.lock().unwrap())
}

#[derive(Debug)]
struct Mock(Arc<ServerUtilities>);

impl DeviceService for Mock {
    fn init(device: DeviceId) -> Self {
        let (service, properties) = (ServiceId::of::<Self>(device), properties(*TARGET.wait()));
        let layouts = PitchedMemoryLayoutPolicy::new(properties.memory.alignment as usize);
        let logger = Arc::new(ServerLogger::default());
        Self(Arc::new(ServerUtilities::init(service, "mock", properties, target_properties(), logger, layouts).0))
    }

    fn utilities(&self) -> Arc<dyn Any + Send + Sync> {
        self.0.clone()
    }
}

impl ServerCommunication for Mock {}

impl ServerStorage for Mock {
    type Storage = BytesStorage;

    fn get_resource(&mut self, _: BufferBinding, _: StreamId) -> Result<ManagedResource<BytesResource>, ServerError> {
        panic!("the mock has no memory")
    }
}

impl Server for Mock {
    unsafe fn launch(
        &mut self,
        kernel: Box<dyn CubeKernel>,
        count: CubeCount,
        _: KernelArguments,
        _: StreamId,
        _: LaunchMode,
    ) {
        let CubeCount::Static(x, y, z) = count else { panic!("the host sizes every grid") };
        LAUNCHES.lock().unwrap().push((kernel, [x, y, z].map(u64::from).iter().product()));
    }

    fn logger(&self) -> Arc<ServerLogger> {
        self.0.logger.clone()
    }

    fn utilities(&self) -> Arc<ServerUtilities> {
        self.0.clone()
    }

    fn initialize_memory(&mut self, _: ManagedMemoryHandle, _: u64, _: StreamId) -> Result<(), ServerError> {
        Ok(())
    }

    fn read(&mut self, _: Vec<CopyDescriptor>, _: StreamId) -> DynFut<Result<Vec<Bytes>, ServerError>> {
        panic!("the mock has no memory")
    }

    fn write(&mut self, _: Vec<(CopyDescriptor, Bytes)>, _: StreamId) {}

    fn sync(&mut self, _: Vec<BufferBinding>, _: StreamId) -> DynFut<Result<(), ServerError>> {
        Box::pin(std::future::ready(Ok(())))
    }

    fn check(&mut self, _: Vec<BufferBinding>, _: StreamId) -> Result<(), ServerError> {
        Ok(())
    }

    fn flush(&mut self, _: StreamId) -> Result<(), ServerError> {
        Ok(())
    }

    fn memory_report(&mut self, _: StreamId) -> Option<StreamMemoryReport> {
        None
    }

    fn memory_cleanup(&mut self, _: StreamId) -> Result<(), ServerError> {
        Ok(())
    }

    fn start_profile(&mut self, _: StreamId) -> Result<ProfilingToken, ServerError> {
        Err(ServerError::Generic { reason: "the mock has no clock".into(), backtrace: Default::default() })
    }

    fn end_profile(&mut self, _: StreamId, _: ProfilingToken) -> Result<ProfileDuration, ProfileError> {
        panic!("the mock has no clock")
    }

    fn allocation_mode(&mut self, _: MemoryAllocationMode, _: StreamId) {}
}
