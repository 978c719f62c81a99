//! The manual's links lead somewhere, among its files and in the API reference.

use std::{fs, path::Path};

/// Returns the fragment that GitHub and rustdoc give a heading.
fn fragment_of(line: &str) -> Option<String> {
    let title = line.strip_prefix('#')?.trim_start_matches('#').trim().to_lowercase();
    Some(title.replace(' ', "-").replace(|it: char| !it.is_alphanumeric() && it != '-', ""))
}

fn assert_leads_somewhere(page: &Path, target: &str) {
    let (file, fragment) = target.split_once('#').unwrap_or((target, ""));
    let file = if file.is_empty() { page.into() } else { page.with_file_name(file) };
    let text = fs::read_to_string(&file).unwrap_or_else(|_| panic!("{page:?} links to {target}"));
    let is_there =
        fragment.is_empty() || text.lines().filter_map(fragment_of).any(|it| it == fragment);
    assert!(is_there, "{page:?} links to {target}");
}

fn inline_links(text: &str) -> impl Iterator<Item = &str> {
    let targets = text.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0));
    targets.filter(|target| !target.starts_with("https://"))
}

#[test]
fn every_link_has_a_target_in_both_places() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let read = |file: &Path| fs::read_to_string(root.join(file)).unwrap();
    let (guide, links) = (read("src/guide/mod.rs".as_ref()), read("src/guide/links.md".as_ref()));
    for page in ["README.md", "CHANGELOG.md"].map(|name| root.join(name)) {
        inline_links(&read(&page)).for_each(|target| assert_leads_somewhere(&page, target));
    }
    for page in fs::read_dir(root.join("docs")).unwrap().map(|entry| entry.unwrap().path()) {
        let text = read(&page);
        assert!(
            guide.contains(page.file_stem().unwrap().to_str().unwrap()),
            "the guide lacks {page:?}"
        );
        for target in inline_links(&text) {
            assert!(target.starts_with('#'), "in {page:?}, make {target} a reference link");
            assert_leads_somewhere(&page, target);
        }
        for label in text.split("][").skip(1).filter_map(|rest| Some(rest.split_once(']')?.0)) {
            let definition = format!("[{label}]: ");
            let target = text.lines().find_map(|line| line.strip_prefix(&definition));
            assert_leads_somewhere(
                &page,
                target.unwrap_or_else(|| panic!("{page:?} lacks {definition}")),
            );
            assert!(links.contains(&definition), "src/guide/links.md lacks {definition}");
        }
    }
}
