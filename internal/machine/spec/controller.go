package spec

// Controller is an object that controls pods. Its JSON is a stored format.
type Controller struct {
	APIVersion string `json:"apiVersion"`
	// Name is its Kind/name.
	Name string `json:"name"`
	UID  string `json:"uid"`
}

// Lifetime says that a VM's state lives as long as a controller. With the zero value, it lives until it is given up.
// Its JSON is a stored format.
type Lifetime struct {
	Controller
	// EndReason, unless empty, has the controller count as ended while one of its conditions has that reason.
	EndReason string `json:"endReason,omitempty"`
}

// Limited is false for the zero value.
func (l Lifetime) Limited() bool { return l.UID != "" }

// With returns the lifetime with another controller, unless it is not limited.
func (l Lifetime) With(c Controller) Lifetime {
	if l.Limited() {
		l.Controller = c
	}
	return l
}
