//! What a browser's WebGPU needs besides CubeCL's runtime.
//!
//! A browser reports a shader that does not compile only later, and drops every launch that was submitted with it, the
//! copy for a read included. CubeCL would then return whatever its staging buffer held.

use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Poll;

use cubecl::client::Client;
use cubecl::device_handle::DeviceHandle;
use cubecl::future::channel::bounded;
use cubecl::wgpu::{AutoCompiler, WgpuServer};
use cubecl_environment::stream::StreamId;
use cubecl_server::stream::WriteScoped;
use wasm_bindgen::prelude::*;
use wasm_bindgen_futures::js_sys::{Array, Function, Object, Promise, Proxy, Reflect, global};
use wasm_bindgen_futures::{JsFuture, spawn_local};

use crate::tile::{Class, Hardware, Readback, Refusal};

// wgpu's own bindings panic on an internal error, which is how a driver refuses a valid shader.
#[wasm_bindgen]
extern "C" {
    #[derive(Clone)]
    type GpuDevice;
    #[wasm_bindgen(method, getter, js_name = adapterInfo)]
    fn adapter_info(this: &GpuDevice) -> AdapterInfo;
    #[wasm_bindgen(method, js_name = pushErrorScope)]
    fn push_error_scope(this: &GpuDevice, filter: &str);
    #[wasm_bindgen(method, js_name = popErrorScope)]
    fn pop_error_scope(this: &GpuDevice) -> Promise;
    #[wasm_bindgen(method, setter)]
    fn set_onuncapturederror(this: &GpuDevice, handler: &JsValue);
    #[wasm_bindgen(method)]
    fn destroy(this: &GpuDevice);

    type Adapter;
    #[wasm_bindgen(method, getter)]
    fn features(this: &Adapter) -> Features;

    type Features;
    #[wasm_bindgen(method)]
    fn has(this: &Features, name: &str) -> bool;

    type AdapterInfo;
    #[wasm_bindgen(method, getter)]
    fn vendor(this: &AdapterInfo) -> String;
    #[wasm_bindgen(method, getter)]
    fn architecture(this: &AdapterInfo) -> String;

    type ErrorEvent;
    #[wasm_bindgen(method, getter)]
    fn error(this: &ErrorEvent) -> GpuError;

    type GpuError;
    #[wasm_bindgen(method, getter)]
    fn message(this: &GpuError) -> String;

    #[wasm_bindgen(thread_local_v2, js_namespace = navigator, js_name = hardwareConcurrency)]
    static CORES: JsValue;
}

static HAS_ENDED: AtomicBool = AtomicBool::new(false);

/// Has each device that is requested from now on take subgroups, if its adapter has them. Burn's own products do not
/// compile without, and wgpu has no way to ask for them.
pub fn request_subgroups() -> Result<(), JsValue> {
    const FEATURE: &str = "subgroups";
    let get = |object: &JsValue, name: &str| Reflect::get(object, &name.into());
    let trap = move |request: Function, adapter: Adapter, arguments: Array| -> Result<JsValue, JsValue> {
        let descriptor = Object::assign(&Object::new(), arguments.get(0).unchecked_ref());
        let asked = get(&descriptor, "requiredFeatures")?;
        let features = if asked.is_undefined() { Array::new() } else { Array::from(&asked) };
        if adapter.features().has(FEATURE) {
            features.push(&FEATURE.into());
        }
        Reflect::set(&descriptor, &"requiredFeatures".into(), &features)?;
        request.call1(&adapter, &descriptor)
    };
    let (adapters, handler) = (get(&get(&global(), "GPUAdapter")?, "prototype")?, Object::new());
    Reflect::set(&handler, &"apply".into(), &Closure::<dyn Fn(_, _, _) -> _>::new(trap).into_js_value())?;
    Reflect::set(&adapters, &"requestDevice".into(), &Proxy::new(&get(&adapters, "requestDevice")?, &handler)).map(drop)
}

fn device(client: &Client) -> GpuDevice {
    let server = DeviceHandle::<WgpuServer<AutoCompiler>>::new(client.service_id().device);
    let device = server.submit_blocking(|server| server.write_streams().stream(&StreamId::current()).device.clone());
    let device = device.expect("a browser's server runs on the caller's thread");
    device.as_webgpu().expect("wgpu computes in a browser only through WebGPU").clone().unchecked_into()
}

/// Has any error that no trial [contains](contain) end the device, so that each read from then on fails.
pub fn guard(client: &Client) {
    let device = device(client);
    let ended = device.clone();
    let handler = Closure::once_into_js(move |event: ErrorEvent| {
        log::error!("WebGPU dropped work, so no result can be trusted: {}", event.error().message());
        // The errors that follow come of this one.
        ended.set_onuncapturederror(&JsValue::NULL);
        HAS_ENDED.store(true, Ordering::Relaxed);
        ended.destroy();
    });
    device.set_onuncapturederror(&handler);
}

/// CubeCL panics on a timing whose device has [ended](guard).
pub async fn unless_ended<T>(timing: impl Future<Output = Option<T>>) -> Option<T> {
    let mut timing = pin!(timing);
    let has_ended = || HAS_ENDED.load(Ordering::Relaxed);
    std::future::poll_fn(|context| if has_ended() { Poll::Ready(None) } else { timing.as_mut().poll(context) }).await
}

/// wgpu passes on only the adapter's description, which browsers mostly leave empty, and Rust knows of no cores here.
pub fn describe(client: &Client) -> Hardware {
    let (mut properties, info) = (client.properties().clone(), device(client).adapter_info());
    if properties.identity.name.is_empty() {
        let name = format!("{} {}", info.vendor(), info.architecture());
        properties.identity.name = if name == " " { "WebGPU" } else { name.trim() }.into();
    }
    let hardware = Hardware::of(&properties);
    let cores = CORES.with(JsValue::as_f64).filter(|_| hardware.class == Class::Cpu);
    Hardware { processors: cores.map_or(hardware.processors, |it| it as usize), ..hardware }
}

/// Submits `launches` apart from the program's own, and makes any error among them their result.
pub fn contain<T: Send + 'static>(
    client: &Client,
    launches: impl FnOnce() -> Result<Readback<T>, Refusal>,
) -> Result<Readback<T>, Refusal> {
    const KINDS: [&str; 3] = ["validation", "internal", "out-of-memory"];
    let (device, submit) = (device(client), || client.flush().map_err(|error| Refusal::of_failure(&error)));
    submit()?;
    KINDS.iter().for_each(|kind| device.push_error_scope(kind));
    let (readback, submitted) = (launches(), submit());
    let scopes = KINDS.map(|_| JsFuture::from(device.pop_error_scope()));

    let (sender, verdict) = bounded(1);
    spawn_local(async move {
        for scope in scopes {
            if let Some(error) = scope.await.ok().filter(|it| !it.is_null_or_undefined()) {
                return drop(sender.try_send(error.unchecked_into::<GpuError>().message()));
            }
        }
    });
    let readback = submitted.and(readback)?;
    Ok(Box::pin(async move {
        let answer = readback.await;
        verdict.recv().await.map_or(answer, |message| Err(Refusal::Launch(message)))
    }))
}
