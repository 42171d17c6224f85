use cubecl::prelude::*;

/// A kernel argument that may be absent, which is known when the kernel compiles.
///
/// No kernel takes a bare `ComptimeOption`, or any other enum that derives `CubeLaunch`. CubeCL leaves the variant out of
/// their hash, and its compilation cache goes by the hash alone, so it would run one variant's kernel for another.
#[derive(CubeType, CubeLaunch)]
pub struct Optional<T: LaunchArg> {
    pub value: ComptimeOption<T>,
    #[cube(comptime)]
    pub is_some: bool,
}

impl<T: LaunchArg> From<Option<T::RuntimeArg>> for OptionalLaunch<T> {
    fn from(value: Option<T::RuntimeArg>) -> Self {
        let is_some = value.is_some();
        Self::new(value.into(), is_some)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_kernel_takes_a_bare_enum() {
        let sources = include_dir::include_dir!("$CARGO_MANIFEST_DIR/src");
        let mut folders = vec![&sources];
        let mut signatures = 0;
        while let Some(folder) = folders.pop() {
            folders.extend(folder.dirs());
            for file in
                folder.files().filter(|it| !it.path().ends_with("optional.rs") && !it.path().ends_with("tests.rs"))
            {
                let text = file.contents_utf8().unwrap();
                let structs = text.split("CubeLaunch)]").skip(1).map(|rest| rest.split("\n}").next().unwrap());
                for signature in
                    structs.chain(text.split("#[cube(launch").skip(1).map(|rest| rest.split(") {").next().unwrap()))
                {
                    assert!(!signature.contains("ComptimeOption<") && !signature.contains("enum "), "{signature}");
                    signatures += 1;
                }
            }
        }
        assert!(signatures > 40);
    }
}
