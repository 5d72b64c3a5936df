package main

import (
	"errors"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"strings"
)

// An entry is a model that was found on disk and not yet read: a manifest of an Ollama store, or a
// plain GGUF file.
type entry struct {
	name     string // as listed, always with a tag
	fullName string // with the host, namespace or extension that the listed name leaves out
	path     string
	store    string // empty for a plain file
}

// manifestPattern is manifests/HOST/NAMESPACE/MODEL/TAG, without hidden files.
const manifestPattern = "manifests/*/*/*/[^.]*"

// findModel compares the name with those that scan lists, so a client's text never becomes a path.
func findModel(root, name string) (*model, error) {
	if name == "" {
		return nil, badRequest("model is required")
	}
	entries, err := scan(root)
	if err != nil {
		return nil, err
	}

	wanted := withTag(name)
	for _, e := range entries {
		if strings.EqualFold(wanted, e.name) || strings.EqualFold(wanted, e.fullName) {
			return e.read()
		}
	}
	return nil, failure(http.StatusNotFound, "model %q not found in %s", name, root)
}

// scan lists what is on disk now. The root is a store, a folder of GGUF files, or one such file.
func scan(root string) ([]entry, error) {
	info, err := os.Stat(root)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil, nil
	case err != nil:
		return nil, err
	case !info.IsDir():
		return []entry{plainEntry(root)}, nil
	}

	files, err := os.ReadDir(root)
	if err != nil {
		return nil, err
	}
	manifests, err := fs.Glob(os.DirFS(root), manifestPattern)
	if err != nil {
		return nil, err
	}

	var entries []entry
	for _, manifest := range manifests {
		entries = append(entries, storeEntry(root, manifest))
	}
	for _, file := range files {
		isGGUF := strings.EqualFold(filepath.Ext(file.Name()), ".gguf")
		isHidden := strings.HasPrefix(file.Name(), ".")
		if isGGUF && !isHidden {
			entries = append(entries, plainEntry(filepath.Join(root, file.Name())))
		}
	}
	return entries, nil
}

func plainEntry(path string) entry {
	file := filepath.Base(path)
	stem := strings.TrimSuffix(file, filepath.Ext(file))
	return entry{name: withTag(stem), fullName: withTag(file), path: path}
}

// storeEntry takes a path that matches manifestPattern.
func storeEntry(root, manifest string) entry {
	parts := strings.Split(manifest, "/")
	host := parts[1]
	nameOnHost := parts[2] + "/" + parts[3] + ":" + parts[4]
	fullName := host + "/" + nameOnHost

	// Ollama leaves its own domain, and then its default namespace, out of names.
	name := fullName
	if isOllamaDomain(host) {
		name = strings.TrimPrefix(nameOnHost, "library/")
	}
	return entry{name: name, fullName: fullName, path: filepath.Join(root, manifest), store: root}
}

func isOllamaDomain(host string) bool {
	labels := strings.Split(host, ".")
	return len(labels) > 1 && labels[len(labels)-2] == "ollama"
}

func withTag(name string) string {
	// A colon in an earlier part would be a host's port.
	lastPart := name[strings.LastIndexByte(name, '/')+1:]
	if strings.Contains(lastPart, ":") {
		return name
	}
	return name + ":latest"
}
