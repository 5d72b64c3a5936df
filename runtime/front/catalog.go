package main

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"time"
)

// An entry is a model found on disk, by name alone: a manifest of an Ollama store, or a plain GGUF file.
type entry struct {
	name     string // as listed, always with a tag
	fullName string // with the host and namespace that the listed name may leave out
	path     string
	store    string // empty for a plain file
}

// A model is an entry with its layers read.
type model struct {
	name, digest              string
	size                      int64
	modified                  time.Time
	weights                   string
	template, system, license string
	parameters                []byte
	messages                  []message
	hasAdapter                bool
}

// scan lists what is on disk now. Requests are matched against this list, so a name never becomes a path.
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
	manifests, err := fs.Glob(os.DirFS(root), "manifests/*/*/*/[^.]*")
	var entries []entry
	for _, manifest := range manifests {
		entries = append(entries, storeEntry(root, manifest))
	}
	for _, file := range files {
		if strings.EqualFold(filepath.Ext(file.Name()), ".gguf") && !strings.HasPrefix(file.Name(), ".") {
			entries = append(entries, plainEntry(filepath.Join(root, file.Name())))
		}
	}
	return entries, err
}

func plainEntry(path string) entry {
	file := filepath.Base(path)
	return entry{name: withTag(strings.TrimSuffix(file, filepath.Ext(file))), fullName: withTag(file), path: path}
}

func storeEntry(root, manifest string) entry {
	parts := strings.Split(manifest, "/")
	host, namespace, tagged := parts[1], parts[2], parts[3]+":"+parts[4]
	e := entry{fullName: host + "/" + namespace + "/" + tagged, path: filepath.Join(root, manifest), store: root}
	e.name = e.fullName
	// Ollama leaves its own domain, and then its default namespace, out of names.
	if labels := strings.Split(host, "."); len(labels) > 1 && labels[len(labels)-2] == "ollama" {
		e.name = strings.TrimPrefix(namespace+"/"+tagged, "library/")
	}
	return e
}

func withTag(name string) string {
	if strings.Contains(name[strings.LastIndexByte(name, '/')+1:], ":") {
		return name
	}
	return name + ":latest"
}

func findModel(root, name string) (*model, error) {
	if name == "" {
		return nil, badRequest("model is required")
	}
	entries, err := scan(root)
	if err != nil {
		return nil, err
	}
	for _, e := range entries {
		if strings.EqualFold(withTag(name), e.name) || strings.EqualFold(withTag(name), e.fullName) {
			return e.read()
		}
	}
	return nil, failure(http.StatusNotFound, "model %q not found in %s", name, root)
}

func (e entry) read() (*model, error) {
	info, err := os.Stat(e.path)
	if err != nil {
		return nil, err
	}
	m := &model{name: e.name, modified: info.ModTime()}
	if e.store == "" {
		// Hashing gigabytes to list a file is too slow, so this identifies the file, not its content.
		m.digest = fmt.Sprintf("%x", sha256.Sum256(fmt.Appendln(nil, e.name, info.Size(), m.modified.UnixNano())))
		m.weights, m.size = e.path, info.Size()
	} else if err := m.readManifest(e); err != nil {
		return nil, fmt.Errorf("model %q is damaged: %w; create or pull it again", e.name, err)
	}
	return m, nil
}

var blobDigest = regexp.MustCompile(`^sha256[:-]([0-9a-f]{64})$`)

func (m *model) readManifest(e entry) error {
	raw, err := os.ReadFile(e.path)
	if err != nil {
		return err
	}
	type descriptor struct {
		MediaType, Digest string
		Size              int64
	}
	var manifest struct {
		Config descriptor
		Layers []descriptor
	}
	if err := json.Unmarshal(raw, &manifest); err != nil {
		return fmt.Errorf("%s: %w", e.path, err)
	}
	m.digest, m.size = fmt.Sprintf("%x", sha256.Sum256(raw)), manifest.Config.Size
	for _, layer := range manifest.Layers {
		digest := blobDigest.FindStringSubmatch(layer.Digest)
		if digest == nil {
			return fmt.Errorf("%q is not a sha256 digest", layer.Digest)
		}
		m.size += layer.Size
		kind := strings.TrimPrefix(layer.MediaType, "application/vnd.ollama.image.")
		if err := m.readLayer(kind, filepath.Join(e.store, "blobs", "sha256-"+digest[1])); err != nil {
			return err
		}
	}
	if m.weights == "" {
		return errors.New("it has no GGUF layer")
	}
	return nil
}

func (m *model) readLayer(kind, path string) error {
	switch kind {
	case "model":
		m.weights = path
	case "adapter":
		m.hasAdapter = true
	case "template", "prompt", "system", "license", "params", "messages":
		content, err := os.ReadFile(path)
		if err != nil {
			return err
		}
		switch kind {
		case "template", "prompt":
			m.template = string(content)
		case "system":
			m.system = string(content)
		case "license":
			m.license += string(content)
		case "params":
			m.parameters = content
		case "messages":
			return json.Unmarshal(content, &m.messages)
		}
	}
	return nil
}
