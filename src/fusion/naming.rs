//! What reports and errors call Burn's operations.

use std::sync::Arc;

use burn_ir::OperationIr;

/// A fused kernel is named for this many of its different operations.
const MOST_NAMES: usize = 4;

/// The name of the kernel of these operations, such as `mul-scalar+exp`.
pub fn name(operations: &[OperationIr]) -> Arc<str> {
    let mut names: Vec<String> = Vec::new();
    for operation in operations.iter().filter(|it| !matches!(it, OperationIr::Drop(_))) {
        // The debug form begins like `NumericFloat(F32, MulScalar(ScalarOpIr {`.
        let text = format!("{operation:?}");
        let variant = text.split('{').next().and_then(|it| it.rsplit('(').nth(1)?.rsplit(' ').next()).unwrap_or("");
        let words =
            variant.chars().flat_map(|it| it.is_uppercase().then_some('-').into_iter().chain(it.to_lowercase()));
        let name = if let OperationIr::Custom(it) = operation { it.id.clone() } else { words.skip(1).collect() };
        names.extend((!names.contains(&name)).then_some(name));
    }
    if names.len() > MOST_NAMES {
        names.splice(MOST_NAMES.., ["more".into()]);
    }
    names.join("+").into()
}
