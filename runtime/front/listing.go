package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"log/slog"
	"maps"
	"net/http"
	"slices"
	"strings"
)

// models lists what can be read, newest first. One damaged model must not hide the others.
func (f *front) models() ([]*model, error) {
	entries, err := scan(f.settings.models)
	if err != nil {
		return nil, err
	}
	var models []*model
	for _, e := range entries {
		m, err := e.read()
		if err != nil {
			slog.Warn("model left out of the list", "error", err)
			continue
		}
		models = append(models, m)
	}
	slices.SortStableFunc(models, func(a, b *model) int { return b.modified.Compare(a.modified) })
	return models, nil
}

func (f *front) tags(w http.ResponseWriter, _ *http.Request) error {
	models, err := f.models()
	if err != nil {
		return err
	}
	listed := []object{}
	for _, m := range models {
		listed = append(listed, summary(m))
	}
	return writeJSON(w, object{"models": listed})
}

func (f *front) ps(w http.ResponseWriter, _ *http.Request) error {
	listed := []object{}
	for _, loaded := range f.scheduler.status() {
		row := summary(loaded.model)
		row["expires_at"] = loaded.expires
		row["context_length"] = loaded.contextLength
		row["size"] = cmp.Or(loaded.memory.total, loaded.model.size)
		row["size_vram"] = loaded.memory.onGPU
		listed = append(listed, row)
	}
	return writeJSON(w, object{"models": listed})
}

func (f *front) show(w http.ResponseWriter, r *http.Request) error {
	var request struct {
		Model   string `json:"model"`
		Name    string `json:"name"`
		Verbose bool   `json:"verbose"`
	}
	if err := readJSON(r, &request); err != nil {
		return err
	}
	m, err := findModel(f.settings.models, cmp.Or(request.Model, request.Name))
	if err != nil {
		return err
	}
	header, err := readHeader(m.weights.path, request.Verbose)
	if err != nil {
		return err
	}
	template, _, err := m.templateSource()
	if err != nil {
		return err
	}

	delete(header.metadata, chatTemplateKey)
	return writeJSON(w, object{
		"modelfile":    m.modelfile(),
		"template":     template,
		"system":       m.system,
		"license":      m.license,
		"messages":     m.examples,
		"parameters":   strings.Join(m.parameterLines("%-30s %#v"), "\n"),
		"details":      details(header.metadata),
		"model_info":   header.metadata,
		"tensors":      header.tensors,
		"capabilities": m.capabilityNames(),
		"modified_at":  m.modified,
	})
}

func (m *model) capabilityNames() []string {
	names := []string{"completion"}
	template, err := m.chatTemplate()
	if err != nil {
		return names // A broken template is reported when the model is run.
	}
	can := template.capabilities()
	if can.tools {
		names = append(names, "tools")
	}
	if can.insert {
		names = append(names, "insert")
	}
	if can.thinking {
		names = append(names, "thinking")
	}
	return names
}

func (m *model) modelfile() string {
	lines := []string{"FROM " + m.weights.path}
	addText := func(command, text string) {
		if text != "" {
			lines = append(lines, command+` """`+text+`"""`)
		}
	}
	addText("TEMPLATE", m.template)
	addText("SYSTEM", m.system)
	lines = append(lines, m.parameterLines("PARAMETER %s %#v")...)
	addText("LICENSE", m.license)
	for _, example := range m.examples {
		addText("MESSAGE "+example.Role, example.Content)
	}
	return strings.Join(lines, "\n") + "\n"
}

func summary(m *model) object {
	metadata, err := m.metadata()
	if err != nil {
		slog.Warn("model listed without details", "error", err)
	}
	return object{
		"name":        m.name,
		"model":       m.name,
		"modified_at": m.modified,
		"size":        m.size,
		"digest":      m.digest,
		"details":     details(metadata),
	}
}

func details(metadata object) object {
	family, _ := metadata["general.architecture"].(string)
	return object{
		"parent_model":       "",
		"format":             "gguf",
		"family":             family,
		"families":           []string{family},
		"parameter_size":     parameterSize(metadata),
		"quantization_level": quantizationLevel(metadata),
	}
}

func parameterSize(metadata object) string {
	const (
		million = 1e6
		billion = 1e9
	)
	count, _ := metadata["general.parameter_count"].(uint64)
	if count >= billion {
		return fmt.Sprintf("%.1fB", float64(count)/billion)
	}
	return fmt.Sprintf("%.2fM", float64(count)/million)
}

// fileTypes names the values of general.file_type.
var fileTypes = map[uint64]string{
	0:  "F32",
	1:  "F16",
	2:  "Q4_0",
	3:  "Q4_1",
	7:  "Q8_0",
	8:  "Q5_0",
	9:  "Q5_1",
	10: "Q2_K",
	11: "Q3_K_S",
	12: "Q3_K_M",
	13: "Q3_K_L",
	14: "Q4_K_S",
	15: "Q4_K_M",
	16: "Q5_K_S",
	17: "Q5_K_M",
	18: "Q6_K",
	32: "BF16",
}

func quantizationLevel(metadata object) string {
	fileType, isGiven := metadata["general.file_type"].(uint64)
	name, isKnown := fileTypes[fileType]
	if isGiven && isKnown {
		return name
	}
	return "unknown"
}

// parameterLines has a line for each value. The format takes the name and the value.
func (m *model) parameterLines(format string) []string {
	var parameters object
	_ = json.Unmarshal(m.parameters, &parameters) // A damaged layer is reported when the model is run.
	var lines []string
	for _, name := range slices.Sorted(maps.Keys(parameters)) {
		values, isList := parameters[name].([]any)
		if !isList {
			values = []any{parameters[name]}
		}
		for _, value := range values {
			lines = append(lines, fmt.Sprintf(format, name, value))
		}
	}
	return lines
}
